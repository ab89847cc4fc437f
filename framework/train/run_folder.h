/* The first rank's hold on a run folder: its lock, this attempt's log, and metrics.jsonl. */
#ifndef BT_TRAIN_RUN_FOLDER_H
#define BT_TRAIN_RUN_FOLDER_H

#include <stdio.h>

#include "base/files.h"
#include "spec/spec.h"

typedef struct {
    int64_t step, tokens, memory_bytes;
    double loss, grad_norm, lr, step_ms, tokens_per_s;
    bool validated;
    double validation_loss;
    double waiting_ms, data_ms; /* this rank's, within step_ms */
} bt_metrics;

typedef struct {
    const char *path; /* borrowed */
    int attempt;
    FILE *lock, *metrics;
} bt_run_folder;

/* Creates and locks the folder, takes the next attempt's number, fences earlier attempts off, and
 * copies the log there. The caller closes the folder either way. */
bt_status bt_run_folder_open(const char *path, bt_run_folder *folder, bt_error *err);
void bt_run_folder_close(bt_run_folder *folder); /* accepts {0} */

/* Stores the spec, and takes the metrics back to `step`, where this attempt starts. */
bt_status bt_run_folder_begin(bt_run_folder *folder, const bt_spec *spec, int64_t step,
                              bt_error *err);

bt_status bt_run_folder_record(const bt_run_folder *folder, const bt_metrics *metrics,
                               bt_error *err);

/* Makes the metrics durable: before a checkpoint, so that a resumed run finds no gap in them. */
bt_status bt_run_folder_sync(const bt_run_folder *folder, bt_error *err);

/* A path in a folder that only this attempt uses, on the checkpoints' file system. Once a later
 * attempt has begun, nothing can be made there or moved there. */
bt_path bt_attempt_path(const char *run, int attempt, const char *name);

#endif
