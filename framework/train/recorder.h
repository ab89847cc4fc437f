/* The recorder: the first rank's thread that writes each step's metrics behind the training loop,
 * in order, so that a step does not wait for storage. */
#ifndef BT_TRAIN_RECORDER_H
#define BT_TRAIN_RECORDER_H

#include "train/run_folder.h"

/* With this much unwritten, the next step waits. */
enum { BT_RECORDER_STEPS_MAX = 4096, BT_RECORDER_BYTES_MAX = 32 << 20 };

typedef struct {
    const bt_run_folder *folder; /* borrowed; change it only after a flush */
    int ranks;
    /* Called on the thread, once the step's line is written. */
    void (*on_recorded)(void *context, const bt_metrics *metrics);
    void *context;
} bt_recorder_settings;

/* Every call but the first accepts NULL, which is the recorder of the other ranks. */
typedef struct bt_recorder bt_recorder;

/* The caller stops it either way, which first writes what is queued. */
bt_status bt_recorder_start(bt_recorder_settings settings, bt_recorder **out, bt_error *err);
void bt_recorder_stop(bt_recorder *recorder);

/* Queues a copy. After a line has been lost, all later ones are dropped, so the file has no gap. */
void bt_recorder_add(bt_recorder *recorder, const bt_metrics *metrics);

/* Fails if a line has been lost, or the run folder has left its path. It does not wait. */
bt_status bt_recorder_check(bt_recorder *recorder, bt_error *err);

/* Waits until the queue is empty, and fails if a line has been lost. */
bt_status bt_recorder_flush(bt_recorder *recorder, bt_error *err);

#endif
