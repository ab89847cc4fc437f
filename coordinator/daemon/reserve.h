/* Disk space that BT_HOME keeps back in a file, so that jobs can be stopped when it is full. */
#ifndef BT_COORDINATOR_DAEMON_RESERVE_H
#define BT_COORDINATOR_DAEMON_RESERVE_H

#include "coordinator/job/home.h"

/* Does nothing unless there is room for the whole reserve. */
void bt_reserve_fill(const bt_home *home);

/* Frees only a part of the reserve, since whatever filled the disk may take that too. False once
 * none is left. */
bool bt_reserve_spend(const bt_home *home);

#endif
