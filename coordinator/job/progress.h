/* Updates a job's progress from its reports and from its run folder. */
#ifndef BT_COORDINATOR_JOB_PROGRESS_H
#define BT_COORDINATOR_JOB_PROGRESS_H

#include "base/array.h"
#include "coordinator/job/job.h"

void bt_progress_apply(Bt__Job *job, const Bt__Report *report);

typedef BT_ARRAY(int64_t) bt_steps;

/* The steps of a run's checkpoints, unordered. The caller frees the items. */
bt_steps bt_checkpoint_steps(const char *output);

/* The step of the newest checkpoint in a run folder, or 0. */
int64_t bt_newest_checkpoint(const char *output);

/* Reads the progress from the run folder, since reports are lost while no coordinator listens. */
void bt_progress_read_run(Bt__Job *job);

/* At the current speed. NaN unless the job is running and has taken a step. */
double bt_seconds_left(const Bt__Job *job);

#endif
