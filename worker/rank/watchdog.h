/* A rank's side of supervision: a thread that writes heartbeats, and ends the process once a
 * later attempt has begun. Every call accepts NULL, which is the watchdog of an unsupervised rank.
 */
#ifndef BT_WORKER_RANK_WATCHDOG_H
#define BT_WORKER_RANK_WATCHDOG_H

#include "proto/reporter.h"

typedef struct bt_watchdog bt_watchdog;

/* Call it before MPI starts, and before any thread: it forks. */
bt_watchdog *bt_watchdog_start(void);
void bt_watchdog_stop(bt_watchdog *watchdog);

/* The caller closes the reporter, and before it stops the watchdog. */
bt_reporter *bt_watchdog_open_reporter(const bt_watchdog *watchdog);

void bt_watchdog_note_step(bt_watchdog *watchdog);

/* Every rank makes the same call of these two, before it writes its exit record. After divergence
 * the supervisor fails the job with no retry. A culprit is named with its host, counts against that
 * node, and the job is retried. */
void bt_watchdog_note_divergence(bt_watchdog *watchdog);
void bt_watchdog_note_culprit(bt_watchdog *watchdog, int rank);

/* `is_alone` says that the other ranks know nothing of the failure. */
void bt_watchdog_record_exit(const bt_watchdog *watchdog, int exit_status, const char *failure,
                             bool is_alone);

#endif
