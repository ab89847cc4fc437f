#include "coordinator/launchers/slurm/request.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "coordinator/launchers/slurm/programs.h"
#include "spec/gpus.h"

#define GIB 0x1p30

/* A GPU rank keeps busy its own thread, NCCL's proxy, the checkpoint writer and the tokenizer. */
enum { GPU_RANK_CORES = 4, CPU_RANK_CORES_MAX = 16, GRES_BYTES_MAX = 16 << 10 };

/* A CPU rank gets one core for this many FLOPs in its share of a step. */
static const double step_flops_per_core = 1e10;

/* Beside what the plan counts: a node's supervisor and compiler; a rank's libraries and MPI; and on
 * a GPU the driver's and NCCL's host buffers. */
static const double node_bytes = 1 * GIB, cpu_rank_bytes = 0.25 * GIB, gpu_rank_bytes = 4 * GIB;

static bool template_gives(const char *path, const char *option)
{
    FILE *file = fopen(path, "re");
    bool found = false;
    for (bt_path line; file && !found && fgets(line.text, sizeof line.text, file);)
        found = strncmp(line.text, "#SBATCH", strlen("#SBATCH")) == 0 &&
                strstr(line.text, bt_path_format(" %s", option).text);
    if (file)
        fclose(file);
    return found;
}

bool bt_slurm_user_gives(const bt_spec *spec, const char *option)
{
    const bt_spec_resources *resources = &spec->resources;
    for (size_t i = 0; i < resources->sbatch_args.count; i++)
        if (strncmp(resources->sbatch_args.items[i], option, strlen(option)) == 0)
            return true;
    return resources->template && template_gives(resources->template, option);
}

static double planned(const json_t *plan, const char *key)
{
    return json_number_value(json_object_get(plan, key));
}

static int64_t cores_of_cpu_rank(const bt_spec *spec, const json_t *plan)
{
    double tokens = (double)spec->train.batch * (double)BT_MAX(spec->data.sequence, 1);
    double flops = 6 * planned(plan, "parameters") * tokens / (double)spec->resources.ranks;
    return (int64_t)fmin(fmax(ceil(flops / step_flops_per_core), 1), CPU_RANK_CORES_MAX);
}

/* The checkpoint writer copies a rank's shards into half of the memory that is free, except under
 * offload. On a CPU, memory_bytes has the offloaded state. */
static double bytes_of_node(const bt_spec *spec, const json_t *plan, bool on_gpus)
{
    const bt_spec_resources *resources = &spec->resources;
    double ranks = (double)resources->ranks / (double)resources->nodes;
    double nodes = (double)(resources->min_nodes ? resources->min_nodes : resources->nodes);
    double growth = (double)resources->nodes / nodes; /* of a shard, once nodes are lost */
    double rank = on_gpus ? gpu_rank_bytes + 1.05 * growth * planned(plan, "offloaded_bytes")
                          : cpu_rank_bytes + 1.25 * growth * planned(plan, "memory_bytes");
    double copy = spec->optimizer.offload ? 0 : planned(plan, "checkpoint_bytes");
    return node_bytes + ranks * rank + 2 * copy / nodes;
}

/* Lines such as "gpu:h100:8(S:0-1),gpu:l40s:2", asked for once. Empty if Slurm does not say. */
static const char *list_gres(void)
{
    static char list[GRES_BYTES_MAX];
    static bool is_asked;
    if (!is_asked)
        bt_slurm_run((bt_slurm_id){""}, BT_WORDS("sinfo", "--noheader", "--all", "--format=%G"),
                     list, sizeof list, &(bt_error){0});
    is_asked = true;
    return list;
}

/* The spec's type if the cluster has it; else the cluster's name for the same GPU; else none, where
 * the cluster's GPUs have no types. Otherwise sbatch will say that there is no such GPU. */
static bt_path choose_gres_type(const char *type)
{
    const bt_machine *wanted = bt_gpu_named(type);
    bt_path same = {""};
    bool has_types = false;
    for (const char *gres = list_gres(); (gres = strstr(gres, "gpu:"));) {
        gres += strlen("gpu:");
        int length = (int)strcspn(gres, ":,(\n");
        if (gres[length] != ':')
            continue;
        bt_path name = bt_path_format("%.*s", length, gres);
        if (strcmp(name.text, type) == 0)
            return name;
        if (wanted && bt_gpu_named(name.text) == wanted)
            same = name;
        has_types = true;
    }
    if (*same.text || (!has_types && strstr(list_gres(), "gpu:")))
        return same;
    /* Sites that have only the small A100 call it a100, and the planner's name is no GRES type. */
    return bt_path_format("%s", strcmp(type, "a100-40") == 0 ? "a100" : type);
}

static bool may_go_to_another_cluster(const bt_spec *spec)
{
    return getenv("SLURM_CLUSTERS") || getenv("SBATCH_CLUSTERS") ||
           bt_slurm_user_gives(spec, "--cluster") || bt_slurm_user_gives(spec, "-M");
}

int64_t bt_slurm_gpus_per_node(const bt_spec *spec)
{
    const bt_spec_resources *resources = &spec->resources;
    bt_spec_device device = spec->train.device;
    if (!resources->gpus_per_node &&
        (device == BT_SPEC_DEVICE_CUDA || (resources->gpu_type && device == BT_SPEC_DEVICE_AUTO)))
        return resources->ranks / resources->nodes;
    return resources->gpus_per_node;
}

void bt_slurm_request_make(bt_slurm_request *request, const bt_spec *spec, const json_t *plan)
{
    request->spec = *spec;
    bt_spec_resources *resources = &request->spec.resources;
    resources->gpus_per_node = bt_slurm_gpus_per_node(spec);
    bool on_gpus = resources->gpus_per_node > 0 || bt_slurm_user_gives(spec, "--gpus") ||
                   bt_slurm_user_gives(spec, "--gres=gpu") || bt_slurm_user_gives(spec, "-G");
    bool takes_node = bt_slurm_user_gives(spec, "--exclusive");
    if (resources->cpus_per_rank == BT_SPEC_AUTO && !takes_node)
        resources->cpus_per_rank = on_gpus ? GPU_RANK_CORES : cores_of_cpu_rank(spec, plan);
    if (!resources->memory && plan && !takes_node) {
        snprintf(request->memory, sizeof request->memory, "%.0fG",
                 ceil(bytes_of_node(spec, plan, on_gpus) / GIB));
        resources->memory = request->memory;
    }
    if (resources->gpu_type && !may_go_to_another_cluster(spec) &&
        snprintf(request->gpu_type, sizeof request->gpu_type, "%s",
                 choose_gres_type(resources->gpu_type).text) < (int)sizeof request->gpu_type)
        resources->gpu_type = *request->gpu_type ? request->gpu_type : NULL;
}
