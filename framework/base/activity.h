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
extern const char BT_ACTIVITY_WAITING[];
extern const char BT_ACTIVITY_READING[]; /* a step's data */

/* `operation` must live as long as the process. */
void bt_activity_note(const char *operation);
bt_activity bt_activity_last(void);

/* The seconds that this thread has spent on those two, each up to the note that followed it. */
typedef struct {
    double waiting, reading;
} bt_time_spent;

bt_time_spent bt_activity_time_spent(void);

#endif
