#include "base/activity.h"

#include <stdatomic.h>

#include "base/clock.h"

static _Atomic(const char *) last_operation = "starting";
static _Atomic uint64_t count;
static _Atomic double last_seconds;

void bt_activity_note(const char *operation)
{
    last_operation = operation;
    last_seconds = bt_clock_seconds();
    count++;
}

bt_activity bt_activity_last(void)
{
    return (bt_activity){last_operation, count, last_seconds};
}
