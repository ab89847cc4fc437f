/* The process that looks after one job, with or without a coordinator. It runs attempts until the
 * job is done, refused, stopped by its owner or past hope. Under Slurm it is the batch script's
 * last command, and also carries the job from one allocation to the next. */
#ifndef BT_SUPERVISOR_SUPERVISOR_H
#define BT_SUPERVISOR_SUPERVISOR_H

#include <stdbool.h>

/* Returns the exit status. */
int bt_supervise(const char *folder, bool in_slurm);

#endif
