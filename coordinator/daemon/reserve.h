/* Disk space that BT_HOME keeps back in a file, so that jobs can be stopped when it is full. */
#ifndef BT_COORDINATOR_DAEMON_RESERVE_H
#define BT_COORDINATOR_DAEMON_RESERVE_H

#include "coordinator/job/home.h"

/* Does nothing where there is no room for all of it. */
void bt_reserve_fill(const bt_home *home);

/* Frees a part, since whatever filled the disk may take the rest. False once none is left. */
bool bt_reserve_spend(const bt_home *home);

#endif
