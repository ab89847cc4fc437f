/* A run's log lines and progress bar. */
#ifndef BT_TRAIN_PROGRESS_H
#define BT_TRAIN_PROGRESS_H

#include "train/job.h"
#include "train/run_folder.h"

typedef struct {
    double started, shown; /* by the clock */
    int64_t first_step, steps;
    const char *unit;
} bt_progress;

/* Says what is about to be trained, and on what. */
bt_progress bt_progress_begin(const bt_job *job);
void bt_progress_announce_phase(const bt_job *job);
void bt_progress_step(bt_progress *progress, const bt_metrics *metrics);

#endif
