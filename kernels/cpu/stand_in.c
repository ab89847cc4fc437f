/* A CPU rank's collectives overlap nothing, so the stand-in only has to take as long. */
#include <time.h>

#include "kernels/cpu/vector.h"

static uint64_t now(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (uint64_t)time.tv_sec * 1000000000 + (uint64_t)time.tv_nsec;
}

bt_fault ISA(stand_in)(const bt_stand_in_args *args, const bt_launch *launch)
{
    (void)launch;
    const uint64_t start = now();
    for (size_t at = 0; at < args->to_bytes; at += args->from_bytes)
        memmove((char *)args->to + at, args->from,
                (size_t)bt_least((int64_t)args->from_bytes, (int64_t)(args->to_bytes - at)));
    while ((double)(now() - start) < 1e9 * args->seconds)
        continue;
    if (args->nanoseconds)
        *args->nanoseconds += now() - start;
    return NULL;
}
