/* The Slurm allocation that a supervisor runs in: its nodes, its time, and the way to the next. */
#ifndef BT_COORDINATOR_LAUNCHERS_SLURM_ALLOCATION_H
#define BT_COORDINATOR_LAUNCHERS_SLURM_ALLOCATION_H

#include "coordinator/launchers/slurm/commands.h"

typedef struct bt_allocation bt_allocation;

/* Borrows its arguments. *out is NULL if the job belongs to another Slurm job. */
bt_status bt_allocation_open(const char *job_folder, const bt_spec *spec, bt_allocation **out,
                             bt_error *err);
void bt_allocation_close(bt_allocation *allocation); /* accepts NULL */

/* True once only the margin for a checkpoint is left. False for NULL. */
bool bt_allocation_is_running_out(const bt_allocation *allocation);

/* False once Slurm has ended or requeued it, of which a node that is cut off hears nothing. */
bool bt_allocation_is_live(const bt_allocation *allocation);

/* Adds the names of the nodes that it still has, or none if Slurm does not answer. */
void bt_allocation_list_nodes(const bt_allocation *allocation, bt_strings *nodes);

/* Whether a node of this process's allocation can start a task. */
bool bt_node_answers(const char *node);

/* True if the job cannot do without a node that Slurm still trusts and that starts no process. */
bool bt_allocation_is_held_up_by(const bt_allocation *allocation, const char *node);

/* True if too few good nodes are left here, and another allocation could do better. */
bool bt_allocation_should_move(const bt_allocation *allocation, const Bt__Standing *standing);

/* The command that trains on the usable nodes. It sets the standing's number of ranks. */
bt_status bt_allocation_command(const bt_allocation *allocation, Bt__Standing *standing,
                                const char *spec_path, bt_strings *command, bt_error *err);

/* Sees to it that the job goes on in another allocation, unless someone has cancelled it. It sets
 * the standing's Slurm id. */
bt_status bt_allocation_hand_over(const bt_allocation *allocation, Bt__Standing *standing,
                                  bt_error *err);

#endif
