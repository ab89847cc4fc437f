/* The run folder, as the first rank holds it: its lock, this attempt's log, and metrics.jsonl. */
#ifndef BT_TRAIN_RUN_FOLDER_H
#define BT_TRAIN_RUN_FOLDER_H

#include <stdio.h>

#include "base/files.h"
#include "base/metrics.h"
#include "io/checkpoint/run_place.h"
#include "spec/spec.h"
#include "train/step_reduction.h"

/* Comes before a checkpoint's path in the log, which is how a later attempt knows of it. */
#define BT_SAVED_LOG_WORD "saved "

/* Comes before a validation set's name in its metric. */
#define BT_SET_LOSS_PREFIX "validation_loss/"

typedef struct {
    int64_t step, tokens, memory_bytes;
    double loss, grad_norm, lr, step_ms, tokens_per_s;
    bool validated;
    double validation_loss;
    int skipped_batches;  /* that this step diverged on, before the one that it trained on */
    bt_metric_list named; /* borrowed, until the next step */
    const char *sample;   /* of rollouts, as members of a JSON object; borrowed likewise, or NULL */
    const bt_rank_times *ranks; /* one for each rank; borrowed likewise */
} bt_metrics;

typedef struct {
    bt_run_place place;
    int handle; /* on the folder, wherever it is moved; open while `lock` is */
    FILE *lock, *metrics, *completions;
} bt_run_folder;

/* Refuses a folder where a run would replace files that no run wrote. Otherwise creates and locks
 * it, takes the next attempt's number, fences earlier attempts off, and copies the log there.
 * The caller closes the folder either way. */
bt_status bt_run_folder_open(const char *path, bool profiles, bt_run_folder *folder, bt_error *err);
void bt_run_folder_close(bt_run_folder *folder); /* accepts {0} */

/* The last step that the logs of earlier attempts say was saved, or -1. */
bt_status bt_run_folder_last_saved(const bt_run_folder *folder, int64_t *step, bt_error *err);

/* Stores the spec, and takes the metrics back to `step`, where this attempt starts. */
bt_status bt_run_folder_begin(bt_run_folder *folder, const bt_spec *spec, int64_t step,
                              bt_error *err);

/* Fails once the folder is no longer at its path. */
bt_status bt_run_folder_check_in_place(const bt_run_folder *folder, bt_error *err);

bt_status bt_run_folder_record(const bt_run_folder *folder, const bt_metrics *metrics,
                               bt_error *err);

/* Makes the metrics durable, so that a resumed run finds no gap in them. */
bt_status bt_run_folder_prepare_save(const bt_run_folder *folder, bt_error *err);

typedef enum { BT_FOLDER_IN_PLACE, BT_FOLDER_MOVED, BT_FOLDER_GONE } bt_folder_fate;

/* If the folder has been moved, changes its path to the new one. */
bt_folder_fate bt_run_folder_follow(bt_run_folder *folder);

#endif
