#include "coordinator/launchers/local.h"

#include <inttypes.h>
#include <sched.h>
#include <string.h>

static int64_t machine_cores(void)
{
    cpu_set_t cores;
    return sched_getaffinity(0, sizeof cores, &cores) == 0 ? CPU_COUNT(&cores) : 1;
}

static bool shares_gpus(const Bt__Submission *submission)
{
    for (size_t i = 0; i < submission->n_environment; i++)
        if (strcmp(submission->environment[i], "BT_SHARE_GPU=1") == 0)
            return true;
    return false;
}

bt_status bt_local_admit(Bt__Job *job, const bt_spec *spec, const Bt__Submission *submission,
                         bt_error *err)
{
    const bt_spec_resources *resources = &spec->resources;
    int64_t seen = (int64_t)submission->n_gpus;
    bool demands_gpus = spec->train.device == BT_SPEC_DEVICE_CUDA || resources->gpus_per_node;
    job->cores = job->gpu_count = 0;
    job->ranks = resources->ranks;
    if (resources->nodes > 1)
        return BT_FAIL(err, BT_BAD_INPUT,
                       "the job asks for %" PRId64
                       " nodes, which takes Slurm; submit it on a login "
                       "node, or leave out resources.nodes",
                       resources->nodes);
    if (!demands_gpus && (spec->train.device == BT_SPEC_DEVICE_CPU || !seen)) {
        /* With no cpus_per_rank, the worker takes every core. */
        int64_t asked = resources->ranks * resources->cpus_per_rank;
        job->cores = asked ? BT_MIN(asked, machine_cores()) : machine_cores();
        return BT_OK;
    }
    if (!seen)
        return BT_FAIL(err, BT_BAD_INPUT,
                       "the job asks for GPUs, and this machine shows none; `bt doctor` says why. "
                       "To train without them, set train.device to cpu and leave out "
                       "resources.gpus_per_node");
    if (!shares_gpus(submission))
        job->gpu_count = BT_MAX(resources->ranks, resources->gpus_per_node);
    if (job->gpu_count > seen)
        return BT_FAIL(err, BT_BAD_INPUT,
                       "the job needs %" PRId64 " GPUs, and this machine shows %" PRId64
                       "; use fewer ranks, or set train.device to cpu",
                       job->gpu_count, seen);
    return BT_OK;
}

static bool gpu_is_taken(const char *gpu, const bt_queue *queue)
{
    BT_EACH(other, *queue)
        if (other->record->state == BT__STATE__RUNNING &&
            strstr(bt_path_format(",%s,", other->record->gpus).text,
                   bt_path_format(",%s,", gpu).text))
            return true;
    return false;
}

/* Lists as many free GPUs as the job needs, or as there are. */
static int64_t choose_gpus(const bt_active_job *job, const bt_queue *queue, bt_path *list)
{
    int64_t chosen = 0;
    for (size_t i = 0; i < job->submission->n_gpus && chosen < job->record->gpu_count; i++) {
        const char *gpu = job->submission->gpus[i];
        if (!gpu_is_taken(gpu, queue))
            *list = bt_path_format("%s%s%s", list->text, chosen++ ? "," : "", gpu);
    }
    return chosen;
}

/* The queued job ahead that wants the same kind of resource. There is no backfill, which could
 * starve a large job. */
static const Bt__Job *find_job_ahead(const bt_active_job *job, const bt_queue *queue)
{
    for (const bt_active_job *other = job; other-- > queue->items;)
        if (other->record->state == BT__STATE__QUEUED &&
            ((other->record->cores && job->record->cores) ||
             (other->record->gpu_count && job->record->gpu_count)))
            return other->record;
    return NULL;
}

static bool hold(Bt__Job *record, bt_path reason)
{
    bt_job_set_text(&record->reason, reason.text);
    return false;
}

bool bt_local_place(bt_active_job *job, const bt_queue *queue)
{
    Bt__Job *record = job->record;
    const Bt__Job *ahead = find_job_ahead(job, queue);
    if (ahead)
        return hold(record, bt_path_format("waiting behind job %" PRId64, ahead->id));

    int64_t all_cores = machine_cores(), free_cores = all_cores;
    BT_EACH(other, *queue)
        free_cores -= other->record->state == BT__STATE__RUNNING ? other->record->cores : 0;
    if (record->cores && free_cores < BT_MIN(record->cores, all_cores))
        return hold(record, bt_path_format("waiting for cores: needs %" PRId64 ", %" PRId64 " free",
                                           record->cores, BT_MAX(free_cores, 0)));
    bt_path gpus = {""};
    int64_t free_gpus = choose_gpus(job, queue, &gpus);
    if (free_gpus < record->gpu_count)
        return hold(record, bt_path_format("waiting for GPUs: needs %" PRId64 ", %" PRId64 " free",
                                           record->gpu_count, free_gpus));
    bt_job_set_text(&record->gpus, gpus.text);
    return true;
}
