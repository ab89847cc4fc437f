/* Ties a submitted job to the run that it has saved. Its run folder may be moved, removed or
 * replaced between two attempts, which would otherwise start over or go on with another run.
 * Both calls do nothing outside a submitted job. */
#ifndef BT_TRAIN_JOB_BINDING_H
#define BT_TRAIN_JOB_BINDING_H

#include "train/job.h"

/* Notes the run's id in the job's folder. Training does not depend on that succeeding. */
void bt_job_binding_write(uint64_t run_id);

/* The job has opened its model. */
bt_status bt_job_binding_check(const bt_job *job, bt_error *err);

#endif
