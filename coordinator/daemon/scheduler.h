/* The scheduler: starts queued jobs when they have resources, and records those that end. */
#ifndef BT_COORDINATOR_DAEMON_SCHEDULER_H
#define BT_COORDINATOR_DAEMON_SCHEDULER_H

#include "coordinator/daemon/job_table.h"

/* Call it often while any job is active. It never blocks. */
void bt_scheduler_advance(bt_job_table *table);

#endif
