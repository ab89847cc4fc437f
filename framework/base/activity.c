#include "base/activity.h"

#include <stdatomic.h>

#include "base/clock.h"

const char BT_ACTIVITY_WAITING[] = "waiting for the other ranks";
const char BT_ACTIVITY_READING[] = "reading data";

static _Thread_local bt_activity own_last;
static _Thread_local bt_time_spent spent;

static _Atomic(const char *) last_operation = "starting";
static _Atomic uint64_t count;
static _Atomic double last_seconds;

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
    return (bt_activity){last_operation, count, last_seconds};
}

bt_time_spent bt_activity_time_spent(void)
{
    return spent;
}
