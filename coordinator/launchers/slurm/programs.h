/* Runs Slurm's programs against the right cluster, without the user's default options. */
#ifndef BT_COORDINATOR_LAUNCHERS_SLURM_PROGRAMS_H
#define BT_COORDINATOR_LAUNCHERS_SLURM_PROGRAMS_H

#include "coordinator/job/job_folder.h"

/* Runs words[0] for the job's cluster, as bt_process_read() does. The answer loses the line that
 * names the cluster. The program gets none of the variables that would filter or reformat its
 * answer, such as SQUEUE_PARTITION, or send the question elsewhere. */
bt_status bt_slurm_run(bt_slurm_id id, const char *const *words, char *output, size_t size,
                       bt_error *err);

/* The same, without waiting. The caller reaps the child. */
bt_status bt_slurm_start(bt_slurm_id id, const char *const *words, int output, pid_t *pid,
                         bt_error *err);

/* Cancels the job unless it has started. A failure is ignored. */
void bt_slurm_cancel_pending(bt_slurm_id id);

#endif
