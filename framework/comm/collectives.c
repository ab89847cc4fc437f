#include "comm/collectives.h"

#include "base/activity.h"
#include "device/progress.h"

_Static_assert((int)BT_AXIS_COUNT <= (int)BT_PROGRESS_AXES_MAX, "each axis has a counter");

/* A failure of the first mark is a failure of the stream, which the collective then reports. */
void bt_collective_begin(bt_axis axis, const bt_launch *launch)
{
    (void)bt_progress_mark_collective(launch, (int)axis, bt_axis_name(axis));
}

bt_fault bt_collective_end(bt_axis axis, const bt_launch *launch, bt_fault fault)
{
    return fault ? fault : bt_progress_mark_collective(launch, (int)axis, bt_axis_name(axis));
}

bt_fault bt_group_begin(const bt_groups *groups, bt_axis axis, const bt_launch *launch)
{
    bt_collective_begin(axis, launch);
    return groups->transport->group_begin(groups->comms[axis]);
}

bt_fault bt_group_end(const bt_groups *groups, bt_axis axis, const bt_launch *launch,
                      bt_fault fault)
{
    const bt_fault ended = groups->transport->group_end(groups->comms[axis]);
    return bt_collective_end(axis, launch, fault ? fault : ended);
}
