/* The operation that this process last began, so that the watchdog can say where it hangs.
 * Thread-safe. */
#ifndef BT_BASE_ACTIVITY_H
#define BT_BASE_ACTIVITY_H

#include <stdbool.h>
#include <stdint.h>

typedef struct {
    const char *operation;
    uint64_t count; /* of operations so far; it stops growing when the process hangs */
    double seconds; /* by bt_clock_seconds(), of the last note */

    /* A GPU runs far behind the host, so it reports its own progress. All zero on a CPU. */
    uint64_t device_count;        /* it stops growing when the GPU hangs */
    bool device_is_busy;          /* work is queued that the GPU has not finished */
    const char *device_operation; /* the mesh axis of the collective that it is in, or NULL */
} bt_activity;

/* The operation of a rank that is blocked on others, and so is not the cause of a hang. */
extern const char BT_ACTIVITY_WAITING[];
extern const char BT_ACTIVITY_READING[]; /* a step's data */

/* `operation` must live as long as the process. */
void bt_activity_note(const char *operation);
bt_activity bt_activity_last(void);

/* The seconds that this thread has spent in those two operations. */
typedef struct {
    double waiting, reading;
} bt_time_spent;

bt_time_spent bt_activity_time_spent(void);

enum { BT_PROGRESS_AXES_MAX = 16 };

/* Counters in pinned host memory, which the GPU's streams increment as they pass. */
typedef struct {
    volatile uint64_t programs_finished;
    volatile uint64_t collective_edges[BT_PROGRESS_AXES_MAX]; /* odd inside a collective */
    _Atomic uint64_t programs_queued;
    const char *_Atomic axis_names[BT_PROGRESS_AXES_MAX];
} bt_device_progress;

/* The process has one set of counters, on a memory page of its own. */
bt_device_progress *bt_activity_device_progress(void);

/* Ends the process with status 1, for a failed link to another rank, which the main thread cannot
 * return from. The handler, if one is set, is told the cause first. */
_Noreturn void bt_activity_abort(const char *cause);
void bt_activity_on_abort(void (*handler)(void *context, const char *cause), void *context);

#endif
