/* Adds jobs to the job table. Submitting is idempotent: a repeated token gets its first answer
 * again. */
#ifndef BT_COORDINATOR_DAEMON_SUBMISSIONS_H
#define BT_COORDINATOR_DAEMON_SUBMISSIONS_H

#include "coordinator/daemon/job_table.h"

enum { BT_SWEEP_JOBS_MAX = 1000 };

/* Each fills an empty list with copies of the jobs. */
bt_status bt_submit_job(bt_job_table *table, int64_t uid, Bt__Submission *submission,
                        bt_job_list *jobs, bt_error *err);

/* All of the jobs are queued, or none, even if the coordinator is killed. */
bt_status bt_submit_sweep(bt_job_table *table, int64_t uid, const Bt__Sweep *sweep,
                          bt_job_list *jobs, bt_error *err);

/* Lets a waiting job into its launcher's queue. A deferred spec is replaced by `resolved`, which is
 * NULL for a tool job. On failure the job stays as it was. */
bt_status bt_submit_release(bt_job_table *table, bt_active_job *job, const Bt__Submission *resolved,
                            bt_error *err);

#endif
