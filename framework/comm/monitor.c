#include "comm/monitor.h"

#include <stdatomic.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/activity.h"
#include "base/files.h"
#include "base/thread.h"

enum { POLL_MS = 50 };

struct bt_monitor {
    bt_groups groups;
    bt_thread thread;
    atomic_bool is_stopping;
};

/* An idle communicator may see a peer close that has simply finished first. */
static void check(const bt_groups *groups, bt_axis axis)
{
    if (!groups->comms[axis] || !bt_activity_last().device_operation)
        return;
    bt_fault fault = groups->transport->asynchronous_fault(groups->comms[axis]);
    if (fault)
        bt_activity_abort(bt_path_format("the %s link of rank %d along the %s axis has failed: %s",
                                         groups->transport->name, groups->mesh.rank,
                                         bt_axis_name(axis), fault)
                              .text);
}

static void *poll_communicators(void *argument)
{
    const bt_monitor *monitor = argument;
    for (; !monitor->is_stopping; usleep(POLL_MS * 1000))
        for (bt_axis axis = 0; axis < BT_AXIS_COUNT; axis++)
            check(&monitor->groups, axis);
    return NULL;
}

bt_status bt_monitor_start(const bt_groups *groups, bt_monitor **out, bt_error *err)
{
    bt_monitor *monitor = *out = calloc(1, sizeof *monitor);
    if (!monitor)
        return BT_OUT_OF_MEMORY(err);
    monitor->groups = *groups;
    if (!bt_thread_start(&monitor->thread, poll_communicators, monitor))
        return BT_FAIL(err, BT_FAILED, "cannot start a thread: raise the limit on processes");
    return BT_OK;
}

void bt_monitor_stop(bt_monitor *monitor)
{
    if (!monitor)
        return;
    monitor->is_stopping = true;
    bt_thread_join(&monitor->thread);
    free(monitor);
}
