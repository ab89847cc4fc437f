/* A job's supervisor, which runs with or without a coordinator. It starts attempts until the job
 * succeeds, has bad input, is stopped by its owner or runs out of retries. Under Slurm it is the
 * batch script's last command, and also requeues the job. */
#ifndef BT_COORDINATOR_SUPERVISOR_SUPERVISOR_H
#define BT_COORDINATOR_SUPERVISOR_SUPERVISOR_H

#include <stdbool.h>

/* Returns the exit status. */
int bt_supervise(const char *folder, bool in_slurm);

#endif
