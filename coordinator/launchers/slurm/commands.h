/* Submitting to Slurm and querying it. Each call blocks on sbatch or squeue, so the coordinator's
 * event loop makes none of them. */
#ifndef BT_COORDINATOR_LAUNCHERS_SLURM_COMMANDS_H
#define BT_COORDINATOR_LAUNCHERS_SLURM_COMMANDS_H

#include "coordinator/launchers/slurm/programs.h"
#include "spec/spec.h"

/* Tells a resubmitted job which one it takes over from. */
#define BT_PREDECESSOR_VARIABLE "BT_SLURM_PREDECESSOR"

/* True if sbatch is on the PATH and has a configuration. It asks no daemon. */
bool bt_slurm_is_set_up(void);

/* The id of the Slurm job that this process runs in. It names its cluster if SLURM_CLUSTERS sent it
 * there. */
bt_slurm_id bt_slurm_own_id(void);

/* One of squeue's --Format fields, such as "State". Empty if Slurm cannot or will not say. */
bt_path bt_slurm_ask(bt_slurm_id id, const char *field);
bt_path bt_slurm_excluded(bt_slurm_id id); /* the job's --exclude list */

/* Reads [DAYS-][HOURS:]MINUTES:SECONDS. Anything else, such as UNLIMITED, gives 0. */
double bt_slurm_seconds(const char *time);

typedef struct {
    const char *folder; /* the job's */
    const bt_spec *spec;
    bt_slurm_id predecessor; /* which must end first, or none */
    const char *excluded;    /* nodes, in place of those that the user excludes; or NULL */
    bool is_test_only; /* sbatch --test-only: only asks whether the cluster has the nodes, busy or
                          not */
} bt_sbatch;

/* Writes the batch script and submits it. BT_BAD_INPUT is Slurm's refusal, and BT_FAILED is worth
 * another try. */
bt_status bt_slurm_submit(const bt_sbatch *request, bt_error *err);

/* Moves to the folder that the job was submitted in, and gives its spec to the caller. */
bt_status bt_slurm_enter_job(const char *folder, bt_spec **spec, bt_error *err);

/* Submits the job of a folder, and records a failure in its status file. */
bt_status bt_slurm_submit_folder(const char *folder, bt_error *err);

#endif
