/* The Slurm allocation that a supervisor runs in: its nodes, its time limit, and requeueing. */
#ifndef BT_COORDINATOR_LAUNCHERS_SLURM_ALLOCATION_H
#define BT_COORDINATOR_LAUNCHERS_SLURM_ALLOCATION_H

#include "coordinator/launchers/slurm/commands.h"

typedef struct bt_allocation bt_allocation;

/* Borrows its arguments. *out is NULL if the job belongs to another Slurm job. */
bt_status bt_allocation_open(const char *job_folder, const bt_spec *spec, bt_allocation **out,
                             bt_error *err);
void bt_allocation_close(bt_allocation *allocation); /* accepts NULL */

/* True once only recovery.margin is left of the time limit. False for NULL. */
bool bt_allocation_is_running_out(const bt_allocation *allocation);

/* False once Slurm has ended or requeued the allocation. A node that is cut off gets no signal of
 * that. */
bool bt_allocation_is_live(const bt_allocation *allocation);

/* Adds the names of the nodes that it still has, or none if Slurm does not answer. */
void bt_allocation_list_nodes(const bt_allocation *allocation, bt_strings *nodes);

/* Whether a node of this process's allocation can start a task. */
bool bt_node_answers(const char *node);

/* True if the job needs a node that starts no task, and that Slurm has not yet marked down. */
bool bt_allocation_is_held_up_by(const bt_allocation *allocation, const char *node);

/* True if too few healthy nodes are left in this allocation, and another could have enough. */
bool bt_allocation_should_move(const bt_allocation *allocation, const bt_job_status *job_status);

/* Builds the srun or mpirun command for the usable nodes, and sets the status's number of ranks. */
bt_status bt_allocation_command(const bt_allocation *allocation, bt_job_status *job_status,
                                const char *spec_path, bt_strings *command, bt_error *err);

/* Requeues or resubmits the job, unless someone has cancelled it. It updates the status's Slurm id.
 */
bt_status bt_allocation_requeue(const bt_allocation *allocation, bt_job_status *job_status,
                                bt_error *err);

#endif
