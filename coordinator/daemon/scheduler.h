/* Moves active jobs along: starts those that have room, and settles the attempts that end. */
#ifndef BT_COORDINATOR_DAEMON_SCHEDULER_H
#define BT_COORDINATOR_DAEMON_SCHEDULER_H

#include "coordinator/daemon/job_table.h"

/* Call it often while any job is active. It never waits for one. */
void bt_scheduler_advance(bt_ledger *ledger);

#endif
