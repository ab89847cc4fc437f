#include "device/progress.h"

#include "base/activity.h"

/* A process trains on one device, so this is the process's state, as the counters are. */
static const bt_backend *reporting;

void bt_progress_enable(const bt_backend *backend)
{
    if (!reporting && backend->increment &&
        !backend->pin(bt_activity_device_progress(), sizeof(bt_device_progress)))
        reporting = backend;
}

/* The planner's mock device has no library, and may be used beside a real one. */
static bool reports(const bt_launch *launch)
{
    return reporting && launch->library;
}

bt_fault bt_progress_mark_program(const bt_launch *launch)
{
    if (!reports(launch))
        return NULL;
    bt_device_progress *progress = bt_activity_device_progress();
    progress->programs_queued++;
    return reporting->increment(launch, &progress->programs_finished);
}

bt_fault bt_progress_mark_collective(const bt_launch *launch, int axis, const char *axis_name)
{
    if (!reports(launch))
        return NULL;
    bt_device_progress *progress = bt_activity_device_progress();
    progress->axis_names[axis] = axis_name;
    return reporting->increment(launch, &progress->collective_edges[axis]);
}
