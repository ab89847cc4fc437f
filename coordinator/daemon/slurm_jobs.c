#include "coordinator/daemon/slurm_jobs.h"

#include <string.h>

#include "base/clock.h"
#include "coordinator/launchers/slurm/excluded_nodes.h"

enum { LOOK_SECONDS = 2, SBATCH_RETRY_SECONDS = 30, READMIT_SECONDS = 30 };

static bool is_among(const char *state, const char *const *states)
{
    while (*states && strcmp(state, *states) != 0)
        states++;
    return *states;
}

static bt_status show(bt_ledger *ledger, bt_active_job *job, Bt__State state, const char *reason,
                      bt_error *err)
{
    Bt__Job *record = job->record;
    if (record->wanted_state == BT__STATE__RUNNING)
        bt_job_set_text(&record->reason, bt_printable(reason).text);
    if (state == record->state)
        return BT_OK;
    bt_survey_hasten(&ledger->survey);
    return bt_ledger_move(ledger, record, state, err);
}

static bt_status submit(bt_ledger *ledger, bt_active_job *job, bt_error *err)
{
    if (job->record->wanted_state != BT__STATE__RUNNING)
        return bt_ledger_grant_wish(ledger, job, err);
    if (bt_job_is_own(job->record) && bt_clock_seconds() >= job->start_at) {
        BT_TRY(err, bt_active_job_start_helper(job, BT_SUBMIT_TO_SLURM, &(bt_strings){0}, err));
        job->start_at = bt_clock_seconds() + SBATCH_RETRY_SECONDS;
        job->look_at = 0;
    }
    bool has_reason = job->standing && *job->standing->reason;
    return show(ledger, job, BT__STATE__QUEUED,
                has_reason ? job->standing->reason : "waiting for sbatch", err);
}

static bt_status submit_again(bt_ledger *ledger, bt_active_job *job, bt_error *err)
{
    bt_slurm_id_forget(job->record->folder);
    bt_job_set_text(&job->record->slurm_id, "");
    job->start_at = 0;
    return submit(ledger, job, err);
}

/* Slurm is done with the job, and its supervisor has not said how it ends. */
static bt_status outlive(bt_ledger *ledger, bt_active_job *job, bt_error *err)
{
    const Bt__Job *record = job->record;
    const bt_sighting *last = &job->sighting;
    bool is_own = bt_job_is_own(record);
    bool was_supervised =
        job->standing && bt_slurm_is_same_job(job->standing->slurm_id, record->slurm_id);
    if (!is_own && !strcmp(last->state, "COMPLETED"))
        return bt_ledger_settle(ledger, job, BT__STATE__SUCCEEDED, BT_EXIT_DONE, "", err);
    if (record->wanted_state != BT__STATE__RUNNING)
        return bt_ledger_grant_wish(ledger, job, err);
    if (!strcmp(last->state, "CANCELLED"))
        return bt_ledger_settle(ledger, job, BT__STATE__CANCELLED, BT_EXIT_STOPPED,
                                "cancelled in Slurm", err);
    if (is_own && ((was_supervised && job->standing->state == BT__STATE__RUNNING) ||
                   is_among(last->state, BT_WORDS("NODE_FAIL", "BOOT_FAIL", "PREEMPTED")) ||
                   (was_supervised && is_among(last->state, BT_WORDS("TIMEOUT", "FAILED")))))
        return submit_again(ledger, job, err);
    bt_path reason =
        *last->state
            ? bt_path_format("Slurm job %s ended as %s with status %d; `bt logs` may say why",
                             record->slurm_id, last->state, last->exit_status)
            : bt_path_format("Slurm no longer knows job %s; `bt resume` goes on", record->slurm_id);
    return bt_ledger_settle(ledger, job, BT__STATE__FAILED, BT_EXIT_FAILED, reason.text, err);
}

/* The outcome is not awaited: if the next survey shows no change, the command is given again. */
static bt_status run_in_background(bt_slurm_id id, const char *program, const char *action,
                                   bt_error *err)
{
    return bt_slurm_start(id, BT_WORDS(program, action, bt_slurm_id_number(id).text), 0,
                          &(pid_t){0}, err);
}

/* A pending job has no supervisor to act for it. */
static bt_status tend_pending(bt_active_job *job, bt_error *err)
{
    bt_slurm_id id = bt_slurm_id_of(job->record->slurm_id);
    if (job->record->wanted_state != BT__STATE__RUNNING)
        return run_in_background(id, "scancel", "--state=PENDING", err);
    /* Slurm holds a job that a faulty node could not launch, and drains the node. */
    if (strcmp(job->sighting.reason, "launch failed requeued held") == 0)
        return run_in_background(id, "scontrol", "release", err);
    if (!strstr(job->sighting.reason, "ReqNodeNotAvail") || !job->standing ||
        !*bt_suspects_to_avoid(job->standing).text || bt_clock_seconds() < job->readmit_at)
        return BT_OK;
    job->readmit_at = bt_clock_seconds() + READMIT_SECONDS;
    return bt_active_job_start_helper(job, BT_READMIT_SUSPECTS, &(bt_strings){0}, err);
}

static bt_status follow(bt_ledger *ledger, bt_active_job *job, bt_error *err)
{
    const Bt__Job *record = job->record;
    bt_sighting *last = &job->sighting;
    bool is_seen = strcmp(last->id.text, record->slurm_id) == 0, is_new = is_seen && last->is_new;
    last->is_new = false;
    job->start_at = 0;
    if (is_seen && is_among(last->state,
                            BT_WORDS("", "COMPLETED", "FAILED", "CANCELLED", "TIMEOUT", "NODE_FAIL",
                                     "BOOT_FAIL", "PREEMPTED", "OUT_OF_MEMORY", "DEADLINE")))
        return outlive(ledger, job, err);
    if (!is_seen ||
        (record->wanted_state != BT__STATE__RUNNING && record->state == BT__STATE__QUEUED))
        bt_survey_hasten(&ledger->survey);
    bool is_pending = is_seen && !strcmp(last->state, "PENDING");
    if (is_pending && is_new && bt_job_is_own(record))
        BT_TRY(err, tend_pending(job, err));
    if (is_pending)
        return show(ledger, job, BT__STATE__QUEUED,
                    bt_path_format("waiting in Slurm's queue: %s", last->reason).text, err);
    if (job->standing && job->standing->state == BT__STATE__RUNNING)
        return show(ledger, job, BT__STATE__RUNNING, "", err);
    return show(ledger, job, BT__STATE__QUEUED, "waiting for Slurm to start it", err);
}

bt_status bt_slurm_job_advance(bt_ledger *ledger, bt_active_job *job, bt_error *err)
{
    /* The lock comes first: once it is free, sbatch has left all that it will. */
    if (bt_job_is_own(job->record) && bt_job_helper_is_alive(job->record->folder))
        return bt_active_job_pass_on_wish(job, err);
    job->look_at = bt_clock_seconds() + LOOK_SECONDS;
    int64_t attempts = job->record->attempts;
    bt_active_job_refresh(job);
    if (job->record->attempts != attempts) {
        job->sighting.id = (bt_slurm_id){""}; /* it was made before this attempt */
        bt_survey_hasten(&ledger->survey);
    }
    if (bt_active_job_has_ended(job))
        return bt_ledger_accept_ending(ledger, job, err);
    BT_TRY(err, bt_active_job_pass_on_wish(job, err));
    return *job->record->slurm_id ? follow(ledger, job, err) : submit(ledger, job, err);
}
