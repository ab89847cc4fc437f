#include "coordinator/daemon/slurm_jobs.h"

#include <string.h>

#include "base/clock.h"
#include "coordinator/launchers/slurm/excluded_nodes.h"

enum { CHECK_SECONDS = 2, SBATCH_RETRY_SECONDS = 30, READMIT_SECONDS = 30 };

static bool is_among(const char *state, const char *const *states)
{
    while (*states && strcmp(state, *states) != 0)
        states++;
    return *states;
}

static bt_status show(bt_job_table *table, bt_active_job *job, Bt__State state, const char *reason,
                      bt_error *err)
{
    Bt__Job *record = job->record;
    if (record->wanted_state == BT__STATE__RUNNING)
        bt_job_set_text(&record->reason, bt_printable(reason).text);
    if (state == record->state)
        return BT_OK;
    bt_slurm_poll_hasten(&table->poll);
    return bt_job_table_set_state(table, record, state, err);
}

static bt_status submit(bt_job_table *table, bt_active_job *job, bt_error *err)
{
    if (job->record->wanted_state != BT__STATE__RUNNING)
        return bt_job_table_stop_as_requested(table, job, err);
    if (bt_job_is_own(job->record) && bt_clock_seconds() >= job->start_at) {
        BT_TRY(err, bt_active_job_start_helper(job, BT_SUBMIT_TO_SLURM, &(bt_strings){0}, err));
        job->start_at = bt_clock_seconds() + SBATCH_RETRY_SECONDS;
        job->check_at = 0;
    }
    bool has_reason = job->job_status && *job->job_status->reason;
    return show(table, job, BT__STATE__QUEUED,
                has_reason ? job->job_status->reason : "waiting for sbatch", err);
}

static bt_status submit_again(bt_job_table *table, bt_active_job *job, bt_error *err)
{
    bt_slurm_id_forget(job->record->folder);
    bt_job_set_text(&job->record->slurm_id, "");
    job->start_at = 0;
    return submit(table, job, err);
}

/* Slurm has ended the job, and its supervisor left no final status. */
static bt_status handle_end(bt_job_table *table, bt_active_job *job, bt_error *err)
{
    const Bt__Job *record = job->record;
    const bt_squeue_row *last = &job->squeue;
    bool is_own = bt_job_is_own(record);
    bool was_supervised =
        job->job_status && bt_slurm_is_same_job(job->job_status->slurm_id, record->slurm_id);
    if (!is_own && !strcmp(last->state, "COMPLETED"))
        return bt_job_table_finish(table, job, BT__STATE__SUCCEEDED, BT_EXIT_DONE, "", err);
    if (record->wanted_state != BT__STATE__RUNNING)
        return bt_job_table_stop_as_requested(table, job, err);
    if (!strcmp(last->state, "CANCELLED"))
        return bt_job_table_finish(table, job, BT__STATE__CANCELLED, BT_EXIT_STOPPED,
                                   "cancelled in Slurm", err);
    if (is_own && ((was_supervised && job->job_status->state == BT__STATE__RUNNING) ||
                   is_among(last->state, BT_WORDS("NODE_FAIL", "BOOT_FAIL", "PREEMPTED")) ||
                   (was_supervised && is_among(last->state, BT_WORDS("TIMEOUT", "FAILED")))))
        return submit_again(table, job, err);
    bt_path reason =
        *last->state
            ? bt_path_format("Slurm job %s ended as %s with status %d; `bt logs` may say why",
                             record->slurm_id, last->state, last->exit_status)
            : bt_path_format("Slurm no longer knows job %s; `bt resume` goes on", record->slurm_id);
    return bt_job_table_finish(table, job, BT__STATE__FAILED, BT_EXIT_FAILED, reason.text, err);
}

/* The outcome is not awaited: if the next poll shows no change, the command is given again. */
static bt_status run_in_background(bt_slurm_id id, const char *program, const char *action,
                                   bt_error *err)
{
    return bt_slurm_start(id, BT_WORDS(program, action, bt_slurm_id_number(id).text), 0,
                          &(pid_t){0}, err);
}

/* The coordinator acts for a pending job, which has no supervisor yet. */
static bt_status tend_pending(bt_active_job *job, bt_error *err)
{
    bt_slurm_id id = bt_slurm_id_of(job->record->slurm_id);
    if (job->record->wanted_state != BT__STATE__RUNNING)
        return run_in_background(id, "scancel", "--state=PENDING", err);
    /* Slurm holds a job that a faulty node could not launch, and drains the node. */
    if (strcmp(job->squeue.reason, "launch failed requeued held") == 0)
        return run_in_background(id, "scontrol", "release", err);
    if (!strstr(job->squeue.reason, "ReqNodeNotAvail") || !job->job_status ||
        !*bt_excluded_nodes(job->job_status).text || bt_clock_seconds() < job->readmit_at)
        return BT_OK;
    job->readmit_at = bt_clock_seconds() + READMIT_SECONDS;
    return bt_active_job_start_helper(job, BT_READMIT_NODES, &(bt_strings){0}, err);
}

static bt_status follow(bt_job_table *table, bt_active_job *job, bt_error *err)
{
    const Bt__Job *record = job->record;
    bt_squeue_row *last = &job->squeue;
    bool is_seen = strcmp(last->id.text, record->slurm_id) == 0, is_new = is_seen && last->is_new;
    last->is_new = false;
    job->start_at = 0;
    if (is_seen && is_among(last->state,
                            BT_WORDS("", "COMPLETED", "FAILED", "CANCELLED", "TIMEOUT", "NODE_FAIL",
                                     "BOOT_FAIL", "PREEMPTED", "OUT_OF_MEMORY", "DEADLINE")))
        return handle_end(table, job, err);
    if (!is_seen ||
        (record->wanted_state != BT__STATE__RUNNING && record->state == BT__STATE__QUEUED))
        bt_slurm_poll_hasten(&table->poll);
    bool is_pending = is_seen && !strcmp(last->state, "PENDING");
    if (is_pending && is_new && bt_job_is_own(record))
        BT_TRY(err, tend_pending(job, err));
    if (is_pending)
        return show(table, job, BT__STATE__QUEUED,
                    bt_path_format("waiting in Slurm's queue: %s", last->reason).text, err);
    if (job->job_status && job->job_status->state == BT__STATE__RUNNING)
        return show(table, job, BT__STATE__RUNNING, "", err);
    return show(table, job, BT__STATE__QUEUED, "waiting for Slurm to start it", err);
}

bt_status bt_slurm_job_advance(bt_job_table *table, bt_active_job *job, bt_error *err)
{
    /* The lock is checked first: once it is free, the helper that ran sbatch has written
     * everything. */
    if (bt_job_is_own(job->record) && bt_job_helper_is_alive(job->record->folder))
        return bt_active_job_forward_requested_state(job, err);
    job->check_at = bt_clock_seconds() + CHECK_SECONDS;
    int64_t attempts = job->record->attempts;
    bt_active_job_refresh(job);
    if (job->record->attempts != attempts) {
        job->squeue.id = (bt_slurm_id){""}; /* squeue's row predates this attempt */
        bt_slurm_poll_hasten(&table->poll);
    }
    if (bt_active_job_has_ended(job))
        return bt_job_table_accept_final_status(table, job, err);
    BT_TRY(err, bt_active_job_forward_requested_state(job, err));
    return *job->record->slurm_id ? follow(table, job, err) : submit(table, job, err);
}
