/* Jobs that were submitted with --after, like Slurm's --dependency=afterok. Such a job holds no
 * resources until the other has succeeded. A helper then resolves its spec and checks its inputs,
 * as bt-submit would have, and the job joins its launcher's queue. */
#ifndef BT_COORDINATOR_DAEMON_WAITING_JOBS_H
#define BT_COORDINATOR_DAEMON_WAITING_JOBS_H

#include "coordinator/daemon/job_table.h"

/* Takes the next step that is due. It never blocks. */
bt_status bt_waiting_job_advance(bt_job_table *table, bt_active_job *job, bt_error *err);

#endif
