#ifndef BT_BASE_CLOCK_H
#define BT_BASE_CLOCK_H

#include <time.h>

/* Seconds on a clock that never goes back. */
static inline double bt_clock_seconds(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}

/* Seconds since 1970, for records that other processes and machines read. */
static inline double bt_clock_date(void)
{
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}

#endif
