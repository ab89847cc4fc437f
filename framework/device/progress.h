/* Has a GPU report its progress to base/activity.h, so that the watchdog can tell a hung kernel
 * from a hung collective. On a CPU, or where the counters cannot be pinned, these do nothing. */
#ifndef BT_DEVICE_PROGRESS_H
#define BT_DEVICE_PROGRESS_H

#include "device/backend.h"

/* Call it with the device open. */
void bt_progress_enable(const bt_backend *backend);

/* Call it after queueing each program, outside CUDA graph capture. */
bt_fault bt_progress_mark_program(const bt_launch *launch);

/* Call it before and after each collective. `axis_name` must live as long as the process. */
bt_fault bt_progress_mark_collective(const bt_launch *launch, int axis, const char *axis_name);

#endif
