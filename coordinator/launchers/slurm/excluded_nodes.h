/* Excludes a node from a job once two failures were attributed to it, for as long as Slurm has
 * enough other nodes. Lists of nodes are comma-separated. */
#ifndef BT_COORDINATOR_LAUNCHERS_SLURM_EXCLUDED_NODES_H
#define BT_COORDINATOR_LAUNCHERS_SLURM_EXCLUDED_NODES_H

#include "coordinator/launchers/slurm/commands.h"

/* Counts a failure against a node of the status's Slurm job. */
void bt_excluded_nodes_count_failure(bt_job_status *job_status, const char *node);

bt_path bt_excluded_nodes(const bt_job_status *job_status);
int bt_nodes_count_in(const char *list, const char *node);

/* The --exclude list for the job's next allocation: the user's, plus the failed nodes unless that
 * leaves too few. *avoids says whether those were added. */
bt_path bt_excluded_nodes_for_sbatch(const char *folder, const bt_spec *spec,
                                     const bt_job_status *job_status, bool *avoids);

/* Lifts the exclusion from a folder's pending job, if too few other nodes are now up. */
bt_status bt_excluded_nodes_readmit(const char *folder, bt_error *err);

#endif
