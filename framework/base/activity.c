#include "base/activity.h"

#include <stdatomic.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/error.h"
#include "base/log.h"

const char BT_ACTIVITY_WAITING[] = "waiting for the other ranks";
const char BT_ACTIVITY_READING[] = "reading data";

static _Thread_local bt_activity own_last;
static _Thread_local bt_time_spent spent;

static _Atomic(const char *) last_operation = "starting";
static _Atomic uint64_t count;
static _Atomic double last_seconds;

static union {
    bt_device_progress counters;
    _Alignas(4096) char page[4096];
} progress;

static void (*_Atomic abort_handler)(void *context, const char *cause);
static void *_Atomic abort_context;

void bt_activity_note(const char *operation)
{
    double now = bt_clock_seconds();
    if (own_last.operation == BT_ACTIVITY_WAITING)
        spent.waiting += now - own_last.seconds;
    else if (own_last.operation == BT_ACTIVITY_READING)
        spent.reading += now - own_last.seconds;
    last_operation = own_last.operation = operation;
    last_seconds = own_last.seconds = now;
    count++;
}

bt_activity bt_activity_last(void)
{
    const bt_device_progress *device = &progress.counters;
    bt_activity activity = {last_operation, count, last_seconds,
                            .device_count = device->programs_finished};
    activity.device_is_busy = activity.device_count < device->programs_queued;
    for (int axis = 0; axis < BT_PROGRESS_AXES_MAX; axis++) {
        uint64_t edges = device->collective_edges[axis];
        activity.device_count += edges;
        if (edges % 2 == 1) {
            activity.device_operation = device->axis_names[axis];
            activity.device_is_busy = true;
        }
    }
    return activity;
}

bt_device_progress *bt_activity_device_progress(void)
{
    return &progress.counters;
}

void bt_activity_on_abort(void (*handler)(void *context, const char *cause), void *context)
{
    abort_context = context;
    abort_handler = handler;
}

void bt_activity_abort(const char *cause)
{
    bt_log(BT_LOG_ERROR, "%s", cause);
    void (*handler)(void *, const char *) = abort_handler;
    if (handler)
        handler(abort_context, cause);
    _exit(BT_EXIT_FAILED);
}

bt_time_spent bt_activity_time_spent(void)
{
    return spent;
}
