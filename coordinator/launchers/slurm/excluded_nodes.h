/* The nodes that a job's failures were pinned on. It keeps away from one that failed twice, for as
 * long as Slurm has enough others. Lists of nodes have commas between their names. */
#ifndef BT_COORDINATOR_LAUNCHERS_SLURM_EXCLUDED_NODES_H
#define BT_COORDINATOR_LAUNCHERS_SLURM_EXCLUDED_NODES_H

#include "coordinator/launchers/slurm/commands.h"

/* Counts a failure against a node of the standing's Slurm job. */
void bt_suspects_add(Bt__Standing *standing, const char *node);

bt_path bt_suspects_to_avoid(const Bt__Standing *standing);
int bt_nodes_count_in(const char *list, const char *node);

/* What the job's next allocation should exclude: the nodes that its user does, and those to avoid
 * unless Slurm is left with too few. */
bt_path bt_suspects_exclusion(const char *folder, const bt_spec *spec, const Bt__Standing *standing,
                              bool *avoids);

/* Lifts the exclusion from a folder's pending job, if too few other nodes are now up. */
bt_status bt_suspects_readmit(const char *folder, bt_error *err);

#endif
