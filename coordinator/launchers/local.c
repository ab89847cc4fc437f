/* Runs jobs on the coordinator's machine, each on cores or GPUs of its own, first come first. */
#include <inttypes.h>
#include <sched.h>
#include <string.h>

#include "coordinator/launchers/launcher.h"
#include "coordinator/supervisor/supervisor.h"

enum { FUTILE_STARTS_MAX = 3 };

static const char VISIBLE_GPUS[] = "CUDA_VISIBLE_DEVICES";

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

static bt_status admit(Bt__Job *job, const bt_spec *spec, const Bt__Submission *submission,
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
        /* Left to itself, the worker takes every core. */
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

/* A small job that passed a large one whenever it fitted could starve it. */
static const Bt__Job *rival_ahead(const bt_active_job *job, const bt_queue *queue)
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

static bool place(bt_active_job *job, const bt_queue *queue)
{
    Bt__Job *record = job->record;
    const Bt__Job *rival = rival_ahead(job, queue);
    if (rival)
        return hold(record, bt_path_format("waiting behind job %" PRId64, rival->id));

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

/* The move is stored first, so that no coordinator gives the same GPUs to another job. */
static bt_status start(bt_ledger *ledger, bt_active_job *job, bt_error *err)
{
    Bt__Job *record = job->record;
    bt_job_set_text(&record->reason, "");
    BT_TRY(err, bt_ledger_move(ledger, record, BT__STATE__RUNNING, err));
    job->futile_starts++;
    bt_strings environment = {0};
    if (record->gpu_count)
        bt_strings_add(&environment, "%s=%s", VISIBLE_GPUS, record->gpus);
    if (bt_active_job_start_helper(job, BT_SUPERVISE_HERE, &environment, err) == BT_OK)
        return BT_OK;
    return bt_ledger_settle(ledger, job, BT__STATE__FAILED, BT_EXIT_FAILED, err->message, err);
}

/* The job's processes are gone. Without a last word, they were killed or the machine restarted. */
static bt_status outlive(bt_ledger *ledger, bt_active_job *job, bt_error *err)
{
    if (bt_active_job_has_ended(job))
        return bt_ledger_accept_ending(ledger, job, err);
    if (job->futile_starts < FUTILE_STARTS_MAX)
        return bt_ledger_move(ledger, job->record, BT__STATE__QUEUED, err);
    return bt_ledger_settle(ledger, job, BT__STATE__FAILED, BT_EXIT_FAILED,
                            "its supervisor cannot start; see `bt logs`", err);
}

static bt_status advance(bt_ledger *ledger, bt_active_job *job, bt_error *err)
{
    const Bt__Job *record = job->record;
    if (record->state == BT__STATE__QUEUED && record->wanted_state != BT__STATE__RUNNING)
        return bt_ledger_grant_wish(ledger, job, err);
    if (record->state == BT__STATE__QUEUED)
        return place(job, &ledger->queue) ? start(ledger, job, err) : BT_OK;
    /* The lock comes first: once it is free, nothing in the folder changes. */
    bool is_alive = bt_job_helper_is_alive(record->folder);
    bt_active_job_refresh(job);
    return is_alive ? bt_active_job_pass_on_wish(job, err) : outlive(ledger, job, err);
}

const bt_launcher bt_local_launcher = {"local", .admit = admit, .advance = advance};
