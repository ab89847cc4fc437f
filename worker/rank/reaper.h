/* When one rank is killed, its launcher kills the rest, and none of them can say which went first.
 * So each rank has a parent that only waits, and records the signal and the moment of its death. */
#ifndef BT_WORKER_RANK_REAPER_H
#define BT_WORKER_RANK_REAPER_H

enum { BT_LAST_WORDS_BYTES = 64 };

/* Returns in the rank, with the signals that stop a run blocked. The keeper passes those on, and
 * exits as the rank did. What the rank last left in the result, unless that is NULL, is recorded as
 * its operation. */
char *bt_keeper_fork(const char *ending_path);

#endif
