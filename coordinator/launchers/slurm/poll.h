/* Polls squeue for all active jobs, in the background. It polls often just after a change, and
 * backs off while nothing changes, to spare slurmctld. */
#ifndef BT_COORDINATOR_LAUNCHERS_SLURM_POLL_H
#define BT_COORDINATOR_LAUNCHERS_SLURM_POLL_H

#include "coordinator/job/active_job.h"

typedef struct {
    pid_t pid; /* of the squeue under way, or 0 */
    int output;
    double started_at, changed_at;
} bt_schema_infer;

void bt_slurm_poll_advance(bt_schema_infer *poll, bt_queue *queue);
void bt_slurm_poll_hasten(bt_schema_infer *poll);

/* Call it for every child that ends. If that was squeue, each job in its list gets a new row. */
void bt_slurm_poll_child_ended(bt_schema_infer *poll, bt_queue *queue, pid_t pid, int wait_status);

#endif
