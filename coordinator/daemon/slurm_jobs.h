/* Takes a Slurm job through its states. A job's supervisor carries it from one allocation to the
 * next, so the coordinator only submits it, follows it, and submits it again if the supervisor dies
 * too. */
#ifndef BT_COORDINATOR_DAEMON_SLURM_JOBS_H
#define BT_COORDINATOR_DAEMON_SLURM_JOBS_H

#include "coordinator/daemon/job_table.h"

/* Brings the job's record up to date, and takes the next step that is due. It never waits for
 * Slurm. */
bt_status bt_slurm_job_advance(bt_job_table *table, bt_active_job *job, bt_error *err);

#endif
