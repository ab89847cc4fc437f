/* Slurm job ids, and the link in a job's folder that names the one Slurm job that may run it. */
#ifndef BT_COORDINATOR_JOB_SLURM_ID_H
#define BT_COORDINATOR_JOB_SLURM_ID_H

#include <stdbool.h>

typedef struct {
    char text[128]; /* "812", "812_3" in an array, "812;CLUSTER" among several; empty for none */
} bt_slurm_id;

bt_slurm_id bt_slurm_id_of(const char *text);      /* parses the id that the text starts with */
bt_slurm_id bt_slurm_id_number(bt_slurm_id id);    /* without its cluster */
const char *bt_slurm_id_cluster(const char *text); /* or "" for the default one */

/* Ignores the cluster, which sbatch names and a job's own environment does not. */
bool bt_slurm_is_same_job(const char *id, const char *other);

bt_slurm_id bt_slurm_id_read(const char *folder);
void bt_slurm_id_forget(const char *folder);

/* Gives the folder to `id` if it belongs to no Slurm job, or to `predecessor`. However often sbatch
 * has run, it is therefore true for one Slurm job alone. */
bool bt_slurm_id_claim(const char *folder, bt_slurm_id id, bt_slurm_id predecessor);

#endif
