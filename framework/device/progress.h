/* Has a GPU report its progress to base/activity.h, so that a hang can be laid to a GPU or a link.
 * On a CPU, or where the counters cannot be pinned, these do nothing. */
#ifndef BT_DEVICE_PROGRESS_H
#define BT_DEVICE_PROGRESS_H

#include "device/backend.h"

/* Call it with the device open. */
void bt_progress_enable(const bt_backend *backend);

/* After each program that is queued. It is not to be captured. */
bt_fault bt_progress_mark_program(const bt_launch *launch);

/* Before and after each collective. `axis_name` must live as long as the process. */
bt_fault bt_progress_mark_collective(const bt_launch *launch, int axis, const char *axis_name);

#endif
