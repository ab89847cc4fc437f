/* The cores, memory and GRES type that a job requests where its spec leaves them open. Slurm's own
 * defaults, one core and often little memory for each task, starve a rank or get it killed. */
#ifndef BT_COORDINATOR_LAUNCHERS_SLURM_REQUEST_H
#define BT_COORDINATOR_LAUNCHERS_SLURM_REQUEST_H

#include <jansson.h>

#include "spec/spec.h"

typedef struct {
    bt_spec spec; /* a shallow copy, which may point to the two texts: it must not move */
    char memory[32], gpu_type[128];
} bt_slurm_request;

/* Fills in cores and memory, and turns the GPU's type into the cluster's name for it. `plan` is the
 * output of `bt-worker plan --json`, or NULL. It may wait for sinfo. */
void bt_slurm_request_make(bt_slurm_request *request, const bt_spec *spec, const json_t *plan);

/* Whether resources.sbatch_args, or a directive of the template, has an option that starts so. */
bool bt_slurm_user_gives(const bt_spec *spec, const char *option);

/* The GPUs that the script asks for on each node. */
int64_t bt_slurm_gpus_per_node(const bt_spec *spec);

#endif
