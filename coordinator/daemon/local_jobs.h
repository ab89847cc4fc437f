/* Takes a job that runs on the coordinator's own machine through its states. */
#ifndef BT_COORDINATOR_DAEMON_LOCAL_JOBS_H
#define BT_COORDINATOR_DAEMON_LOCAL_JOBS_H

#include "coordinator/daemon/job_table.h"

/* Brings the job's record up to date, and takes the next step that is due. It never blocks. */
bt_status bt_local_job_advance(bt_job_table *table, bt_active_job *job, bt_error *err);

#endif
