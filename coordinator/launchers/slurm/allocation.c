#include "coordinator/launchers/slurm/allocation.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/limits.h"
#include "base/log.h"
#include "coordinator/launchers/ranks.h"
#include "coordinator/launchers/slurm/excluded_nodes.h"

enum { HOSTS_BYTES_MAX = 256 << 10 };
enum { SBATCH_TRIES = 6, SBATCH_PAUSE_SECONDS = 10 };

struct bt_allocation {
    const char *folder;
    const bt_spec *spec;
    bt_slurm_id id;
    long restarts;
    double stop_at;
    const char *mpi;
};

static long number_in(const char *text)
{
    return text ? strtol(text, NULL, 10) : 0;
}

static double time_to_stop(const bt_allocation *allocation)
{
    double left = bt_slurm_seconds(bt_slurm_ask(allocation->id, "TimeLeft").text);
    if (left <= 0)
        return INFINITY;
    return bt_clock_seconds() + left - BT_MIN(allocation->spec->recovery.margin, left / 4);
}

static const char *choose_mpi(const bt_spec_resources *resources)
{
    if (resources->ranks == 1)
        return "none";
    if (strcmp(resources->mpi, "auto") != 0)
        return resources->mpi;
    /* Releases of Slurm differ in whether this list goes to stdout or stderr. */
    bt_path list = {""}, library = {""};
    bt_process_read(BT_WORDS("sh", "-c", "srun --mpi=list 2>&1"), NULL, list.text, sizeof list.text,
                    &(bt_error){0});
    bt_process_read(BT_WORDS(bt_installed_path("bin/bt-worker").text, "probe", "--mpi"), NULL,
                    library.text, sizeof library.text, &(bt_error){0});
    /* MPICH is started by its own mpirun: Slurm's pmi2 truncates the long addresses that it may
     * send. */
    static const char *const plugins[][2] = {{"Open MPI", "pmix"}, {"CRAY", "cray_shasta"}};
    for (size_t i = 0; i < BT_COUNT(plugins); i++)
        if (strstr(library.text, plugins[i][0]))
            return strstr(list.text, plugins[i][1]) ? plugins[i][1] : "mpirun";
    return "mpirun";
}

/* A step inherits the job's way of asking for GPUs, and two of those ways harm it. --gpus=N may
 * give a step fewer on a node than the job has there, and cannot be met by a step on fewer nodes.
 * --gpus-per-task hides the other ranks' GPUs, which NCCL needs to see for NVLink. So each step
 * asks for the node's GPUs by count. A --gpu-bind of the user's stands, where srun starts the
 * ranks. */
static void give_steps_all_gpus(const bt_allocation *allocation)
{
    const char *total = getenv("SLURM_GPUS"), *type_end = total ? strrchr(total, ':') : NULL;
    long here = number_in(getenv("SLURM_GPUS_ON_NODE"));
    bool is_even = !total || number_in(type_end ? type_end + 1 : total) ==
                                 here * number_in(getenv("SLURM_JOB_NUM_NODES"));
    if (here <= 0 || !is_even)
        return;
    static const char *const requests[] = {
        "SLURM_GPUS",          "SLURM_GPUS_PER_NODE",  "SLURM_GPUS_PER_SOCKET",
        "SLURM_GPUS_PER_TASK", "SLURM_NTASKS_PER_GPU", "SLURM_TRES_PER_TASK"};
    for (size_t i = 0; i < BT_COUNT(requests); i++)
        unsetenv(requests[i]);
    setenv("SLURM_GRES", bt_path_format("gpu:%ld", here).text, 1);
    static const char *const bindings[] = {"SLURM_GPU_BIND", "SLURM_TRES_BIND"};
    for (size_t i = 0; i < BT_COUNT(bindings); i++) {
        const char *binding = getenv(bindings[i]);
        if (binding && (strstr(binding, "per_task") || strcmp(allocation->mpi, "mpirun") == 0))
            unsetenv(bindings[i]);
    }
}

bt_status bt_allocation_open(const char *job_folder, const bt_spec *spec, bt_allocation **out,
                             bt_error *err)
{
    *out = NULL;
    bt_slurm_id id = bt_slurm_own_id();
    if (!*id.text)
        return BT_FAIL(err, BT_BAD_INPUT, "this is not a Slurm job; give the script to sbatch");
    if (!bt_slurm_id_claim(job_folder, id, bt_slurm_id_of(getenv(BT_PREDECESSOR_VARIABLE))))
        return BT_OK;
    if (!(*out = malloc(sizeof **out)))
        return BT_OUT_OF_MEMORY(err);
    unsetenv("SLURM_CLUSTERS"); /* which srun obeys too */
    **out = (bt_allocation){job_folder, spec, id, number_in(getenv("SLURM_RESTART_COUNT")),
                            .mpi = choose_mpi(&spec->resources)};
    give_steps_all_gpus(*out);
    bt_memlock_raise(); /* srun hands the limit on to the ranks */
    (*out)->stop_at = time_to_stop(*out);
    return BT_OK;
}

void bt_allocation_close(bt_allocation *allocation)
{
    free(allocation);
}

bool bt_allocation_is_running_out(const bt_allocation *allocation)
{
    return allocation && bt_clock_seconds() >= allocation->stop_at;
}

static bool was_requeued(const bt_allocation *allocation)
{
    return number_in(bt_slurm_ask(allocation->id, "RestartCnt").text) > allocation->restarts;
}

/* If slurmctld does not answer, the allocation is taken to be live. */
bool bt_allocation_is_live(const bt_allocation *allocation)
{
    bt_path state = bt_slurm_ask(allocation->id, "State");
    return !*state.text || (strcmp(state.text, "RUNNING") == 0 && !was_requeued(allocation));
}

/* Slurm takes a failed node out of a job that has --no-kill, but not out of its environment. */
void bt_allocation_list_nodes(const bt_allocation *allocation, bt_strings *nodes)
{
    bt_path ranges = bt_slurm_ask(allocation->id, "NodeList");
    char *names = malloc(HOSTS_BYTES_MAX);
    if (names && *ranges.text &&
        bt_slurm_run(allocation->id, BT_WORDS("scontrol", "show", "hostnames", ranges.text), names,
                     HOSTS_BYTES_MAX, &(bt_error){0}) == BT_OK)
        for (char *rest, *node = strtok_r(names, "\n", &rest); node;
             node = strtok_r(NULL, "\n", &rest))
            bt_strings_add(nodes, "%s", node);
    free(names);
}

typedef struct {
    int64_t all, good;
} node_count;

static node_count count_nodes(const bt_allocation *allocation, const char *bad)
{
    bt_strings nodes = {0};
    bt_allocation_list_nodes(allocation, &nodes);
    node_count count = {.all = (int64_t)nodes.list.count};
    BT_EACH(node, nodes.list)
        count.good += !bt_nodes_count_in(bad, *node);
    bt_strings_clear(&nodes);
    if (!count.all)
        count.all = count.good = number_in(getenv("SLURM_JOB_NUM_NODES"));
    return count;
}

static int64_t fewest_nodes(const bt_allocation *allocation)
{
    const bt_spec_resources *resources = &allocation->spec->resources;
    return resources->min_nodes ? resources->min_nodes : resources->nodes;
}

/* The probe asks for no GPU, so that the job's GPU options cannot make a healthy node fail it. */
bool bt_node_answers(const char *node)
{
    bt_strings environment = {0};
    for (char **variable = environ; *variable; variable++) {
        bt_path name = bt_path_format("%.*s", (int)strcspn(*variable, "="), *variable);
        if (strncmp(name.text, "SLURM_", strlen("SLURM_")) != 0 ||
            (!strstr(name.text, "GPU") && !strstr(name.text, "TRES")))
            bt_strings_add(&environment, "%s", *variable);
    }
    bt_path ignored, only = bt_path_format("--nodelist=%s", node);
    bt_status status =
        bt_process_read(BT_WORDS("srun", "--quiet", "--overlap", "--mpi=none", "--gres=none",
                                 "--nodes=1", "--ntasks=1", only.text, "/bin/true"),
                        &environment, ignored.text, sizeof ignored.text, &(bt_error){0});
    bt_strings_clear(&environment);
    return status == BT_OK;
}

bool bt_allocation_is_held_up_by(const bt_allocation *allocation, const char *node)
{
    node_count count = count_nodes(allocation, node);
    return count.good < count.all && count.good < fewest_nodes(allocation) &&
           !bt_node_answers(node);
}

bool bt_allocation_should_move(const bt_allocation *allocation, const bt_job_status *job_status)
{
    node_count count = count_nodes(allocation, bt_excluded_nodes(job_status).text);
    bool avoids = false;
    if (count.good < fewest_nodes(allocation))
        bt_excluded_nodes_for_sbatch(allocation->folder, allocation->spec, job_status, &avoids);
    return avoids || count.all < fewest_nodes(allocation);
}

static void add_srun(const bt_allocation *allocation, int64_t nodes, int64_t per_node,
                     const char *excluded, bt_strings *command)
{
    /* --overlap, since the last attempt's step may linger on a node that no longer answers. */
    bt_strings_append(
        command, BT_WORDS("srun", "--quiet", "--overlap", "--export=ALL", "--kill-on-bad-exit=1"));
    bt_strings_add(command, "--mpi=%s", allocation->mpi);
    bt_strings_add(command, "--nodes=%" PRId64, nodes);
    bt_strings_add(command, "--ntasks=%" PRId64, nodes * per_node);
    bt_strings_add(command, "--ntasks-per-node=%" PRId64, per_node);
    /* Some releases of srun do not inherit --cpus-per-task from the job. */
    int64_t cores = number_in(getenv("SLURM_CPUS_PER_TASK"));
    if (!cores && !getenv("SLURM_CPUS_PER_GPU"))
        cores = allocation->spec->resources.cpus_per_rank;
    if (cores > 0)
        bt_strings_add(command, "--cpus-per-task=%" PRId64, cores);
    if (*excluded)
        bt_strings_add(command, "--exclude=%s", excluded);
}

bt_status bt_allocation_command(const bt_allocation *allocation, bt_job_status *job_status,
                                const char *spec_path, bt_strings *command, bt_error *err)
{
    const bt_spec_resources *resources = &allocation->spec->resources;
    bool uses_mpirun = strcmp(allocation->mpi, "mpirun") == 0;
    bt_path bad = bt_excluded_nodes(job_status);
    node_count count = count_nodes(allocation, bad.text);
    bool avoids = !uses_mpirun && count.good < count.all && count.good >= fewest_nodes(allocation);
    int64_t nodes = BT_MIN(avoids ? count.good : count.all, resources->nodes);
    if (nodes < fewest_nodes(allocation))
        return BT_FAIL(err, BT_FAILED,
                       "the job needs %" PRId64 " nodes, and Slurm gives it %" PRId64,
                       fewest_nodes(allocation), nodes);
    int64_t per_node = resources->ranks / resources->nodes;
    job_status->ranks = nodes * per_node;
    if (uses_mpirun) {
        bt_ranks_add_mpirun(command, job_status->ranks, per_node);
    } else {
        add_srun(allocation, nodes, per_node, avoids ? bad.text : "", command);
    }
    bt_ranks_add_worker(command, spec_path);
    if (nodes < resources->nodes) {
        bt_log(BT_LOG_WARNING, "going on with %" PRId64 " of %" PRId64 " nodes", nodes,
               resources->nodes);
        bt_strings_add(command, "--set=resources.nodes=%" PRId64, nodes);
        bt_strings_add(command, "--set=resources.ranks=%" PRId64, job_status->ranks);
    }
    return BT_OK;
}

/* After a time limit or a pre-emption, Slurm does not continue the job, so we must. */
static bool was_cut_short(const bt_allocation *allocation)
{
    return strcmp(bt_slurm_ask(allocation->id, "Reason").text, "TimeLimit") == 0 ||
           number_in(bt_slurm_ask(allocation->id, "PreemptTime").text) > 0;
}

static bt_status resubmit(const bt_allocation *allocation, const char *excluded, bt_error *err)
{
    const bt_sbatch request = {allocation->folder, allocation->spec, allocation->id,
                               .excluded = excluded};
    bt_status status = bt_slurm_submit(&request, err);
    for (int tries = 1; status == BT_FAILED && tries < SBATCH_TRIES; tries++) {
        sleep(SBATCH_PAUSE_SECONDS);
        status = bt_slurm_submit(&request, err);
    }
    return status == BT_OK ? BT_OK : bt_error_prefix(err, "cannot submit the job again");
}

bt_status bt_allocation_requeue(const bt_allocation *allocation, bt_job_status *job_status,
                                bt_error *err)
{
    bool is_live = bt_allocation_is_live(allocation);
    if (!is_live && (was_requeued(allocation) || !was_cut_short(allocation)))
        return BT_OK;
    bool avoids;
    bt_path excluded =
        bt_excluded_nodes_for_sbatch(allocation->folder, allocation->spec, job_status, &avoids);
    /* A requeue keeps the job's age, but also the nodes that it excludes. Without it, a job that
     * exits in the grace time of a pre-emption would count as finished. */
    if (is_live && strcmp(excluded.text, bt_slurm_excluded(allocation->id).text) == 0) {
        bt_path ignored;
        bt_log(BT_LOG_INFO, "asking Slurm to requeue job %s", allocation->id.text);
        if (bt_slurm_run(allocation->id,
                         BT_WORDS("scontrol", "requeue", bt_slurm_id_number(allocation->id).text),
                         ignored.text, sizeof ignored.text, err) == BT_OK)
            return BT_OK;
    }
    BT_TRY(err, resubmit(allocation, excluded.text, err));
    bt_job_set_text(&job_status->slurm_id, bt_slurm_id_read(allocation->folder).text);
    bt_log(BT_LOG_INFO, "going on as Slurm job %s%s%s", job_status->slurm_id,
           avoids ? ", away from " : "", avoids ? bt_excluded_nodes(job_status).text : "");
    return BT_OK;
}
