/* When one rank is killed, its launcher kills the rest, and none of them can say which went first.
 * So each rank has a reaper: a parent that only waits, and records the signal and the moment of its
 * death. */
#ifndef BT_WORKER_RANK_REAPER_H
#define BT_WORKER_RANK_REAPER_H

enum { BT_LAST_OPERATION_BYTES = 64 };

/* Returns in the rank, with the signals that stop a run blocked. The reaper passes those on, and
 * exits as the rank did. The result is shared memory for the rank's last operation, which goes into
 * the exit record; or NULL. */
char *bt_reaper_fork(const char *exit_record_path);

#endif
