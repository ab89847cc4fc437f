/* Polls a rank's communicators for asynchronous errors. After a network fault NCCL's kernels spin
 * for ever and the main thread waits for them, so the monitor ends the process. */
#ifndef BT_COMM_MONITOR_H
#define BT_COMM_MONITOR_H

#include "base/error.h"
#include "comm/collectives.h"

typedef struct bt_monitor bt_monitor;

/* The groups' communicators must outlive it. */
bt_status bt_monitor_start(const bt_groups *groups, bt_monitor **out, bt_error *err);
void bt_monitor_stop(bt_monitor *monitor); /* accepts NULL */

#endif
