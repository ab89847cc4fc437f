/* Reads the ranks' heartbeats and exit records, and diagnoses deaths, hangs and stragglers from
 * them. */
#ifndef BT_COORDINATOR_SUPERVISOR_HEARTBEATS_H
#define BT_COORDINATOR_SUPERVISOR_HEARTBEATS_H

#include "proto/attempt.h"

typedef struct {
    int exit_status;     /* a BT_EXIT status */
    bt_path cause;       /* of a failure */
    bt_path host;        /* that the failure began on, if it was one rank's */
    bool is_host_absent; /* that host started none of its ranks */
    bool has_diverged;   /* so another attempt would fail in the same way */
} bt_verdict;

typedef struct bt_heartbeats bt_heartbeats;

/* The interval between heartbeats, given recovery.stall. */
double bt_heartbeat_seconds(double stall_seconds);

/* NULL if memory runs out. */
bt_heartbeats *bt_heartbeats_create(bt_attempt attempt, int ranks, double stall_seconds);
void bt_heartbeats_destroy(bt_heartbeats *heartbeats);

/* Reads every rank's files. The calls below go by the last reading. */
void bt_heartbeats_read(bt_heartbeats *heartbeats);

/* True, with a verdict, if the ranks will not end by themselves: one has died, or all hang. */
bool bt_heartbeats_find_fault(const bt_heartbeats *heartbeats, bt_verdict *verdict);

/* True, with a verdict, if any rank has ended. The first to end decides. */
bool bt_heartbeats_find_exit(const bt_heartbeats *heartbeats, bt_verdict *verdict);

/* How many ranks have sent a heartbeat from a host, or with NULL from any. */
int bt_heartbeats_count_on(const bt_heartbeats *heartbeats, const char *host);

/* True, with a sentence that names it, if the others have long been waiting for one rank. */
bool bt_heartbeats_find_straggler(bt_heartbeats *heartbeats, bt_path *sentence);

#endif
