/* What this process last began, so that a watchdog can say where it hangs. Any thread may call. */
#ifndef BT_BASE_ACTIVITY_H
#define BT_BASE_ACTIVITY_H

#include <stdint.h>

typedef struct {
    const char *operation;
    uint64_t count; /* of notes so far: it stands still when the process does */
    double seconds; /* by bt_clock_seconds(), of the last note */
} bt_activity;

/* The operation of a rank that has done its part, and so is not the one that holds things up. */
#define BT_ACTIVITY_WAITING "waiting for the other ranks"

/* `operation` must live as long as the process. */
void bt_activity_note(const char *operation);
bt_activity bt_activity_last(void);

#endif
