/* What the ranks of an attempt say of themselves, and what follows from it. */
#ifndef BT_COORDINATOR_SUPERVISOR_HEARTBEATS_H
#define BT_COORDINATOR_SUPERVISOR_HEARTBEATS_H

#include "proto/attempt.h"

typedef struct {
    int exit_status;     /* one of ours */
    bt_path cause;       /* of a failure */
    bt_path host;        /* that the failure began on, if it was one rank's */
    bool is_host_absent; /* it started none of its ranks */
    bool has_diverged;   /* so another attempt would fail in the same way */
} bt_verdict;

typedef struct bt_pulses bt_pulses;

/* How often ranks should give a pulse, for a job that may stand still this long. */
double bt_pulse_seconds(double stall_seconds);

/* NULL if memory runs out. */
bt_pulses *bt_pulses_create(bt_attempt attempt, int ranks, double stall_seconds);
void bt_pulses_destroy(bt_pulses *pulses);

/* Reads every rank's files. The calls below go by the last reading. */
void bt_pulses_read(bt_pulses *pulses);

/* True, with a verdict, if the ranks will not end by themselves: one has died, or all hang. */
bool bt_pulses_find_fault(const bt_pulses *pulses, bt_verdict *verdict);

/* True, with a verdict, if any rank has ended. The first to end decides. */
bool bt_pulses_find_ending(const bt_pulses *pulses, bt_verdict *verdict);

/* How many ranks have shown life on a host, or with NULL anywhere. */
int bt_pulses_count_on(const bt_pulses *pulses, const char *host);

/* True, with a sentence that names it, if the others have long been waiting for one rank. */
bool bt_pulses_find_straggler(bt_pulses *pulses, bt_path *sentence);

#endif
