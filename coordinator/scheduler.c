#include "coordinator/scheduler.h"

#include <inttypes.h>

#include "base/clock.h"
#include "base/log.h"
#include "coordinator/progress.h"

enum {
    CANCEL_GRACE_SECONDS = 30, /* then the job is killed; one being paused may take its time */
    RETRY_SECONDS = 5,
};

static bt_status launch(bt_ledger *ledger, bt_active_job *job, bt_error *err)
{
    Bt__Job *record = job->record;
    const bt_launcher *launcher = bt_launcher_named(record->launcher);
    if (!launcher->place(job, &ledger->queue))
        return BT_OK;
    bt_job_set_text(&record->reason, "");
    BT_TRY(err, bt_ledger_move(ledger, record, BT__STATE__RUNNING, err));
    job->launched_here = true;
    if (launcher->start(job, ledger->home->address.text, err) == BT_OK)
        return BT_OK;
    record->exit_status = BT_EXIT_FAILED;
    bt_job_set_text(&record->reason, bt_printable(err->message).text);
    return bt_ledger_move(ledger, record, BT__STATE__FAILED, err);
}

/* Orders follow from the stored wish, so a new coordinator gives those that the last did not. */
static bt_status pass_on_wish(bt_active_job *job, bt_error *err)
{
    Bt__State wanted = job->record->wanted_state;
    bt_order order = wanted == BT__STATE__RUNNING ? BT_ORDER_RUN : BT_ORDER_STOP;
    if (wanted == BT__STATE__CANCELLED && job->order == BT_ORDER_STOP &&
        bt_clock_seconds() > job->ordered_at + CANCEL_GRACE_SECONDS)
        order = BT_ORDER_KILL;
    if (order <= job->order)
        return BT_OK;
    BT_TRY(err, bt_launcher_named(job->record->launcher)->order(job->record, order, err));
    job->order = order;
    job->ordered_at = bt_clock_seconds();
    return BT_OK;
}

static Bt__State state_after(const bt_active_job *job, bt_outcome outcome)
{
    Bt__State wanted = job->record->wanted_state;
    if (outcome.exit_status == BT_EXIT_DONE)
        return BT__STATE__SUCCEEDED;
    if (wanted == BT__STATE__CANCELLED)
        return wanted;
    /* The coordinator before this one was killed between storing the attempt and starting it. */
    if (outcome.kind == BT_ATTEMPT_NEVER_STARTED && !job->launched_here)
        return wanted == BT__STATE__RUNNING ? BT__STATE__QUEUED : wanted;
    return outcome.exit_status == BT_EXIT_STOPPED ? BT__STATE__PAUSED : BT__STATE__FAILED;
}

static void explain(Bt__Job *job, Bt__State state, bt_outcome outcome)
{
    if (state == job->wanted_state)
        bt_job_set_text(&job->reason, bt_stop_reason(state));
    else if (state == BT__STATE__PAUSED)
        bt_job_set_text(&job->reason, "stopped by a signal; `bt resume` goes on");
    else if (state != BT__STATE__FAILED)
        bt_job_set_text(&job->reason, "");
    else if (outcome.kind == BT_ATTEMPT_LOST)
        bt_job_set_text(&job->reason, "its processes were killed, or the machine restarted; "
                                      "`bt resume` goes on from the newest checkpoint");
    else
        bt_progress_read_failure(job);
    if (state == BT__STATE__FAILED && !*job->reason)
        bt_job_set_text(&job->reason,
                        "its ranks failed without a message of their own; see `bt logs`");
}

static bt_status watch(bt_ledger *ledger, bt_active_job *job, bt_error *err)
{
    Bt__Job *record = job->record;
    bt_outcome outcome = bt_launcher_named(record->launcher)->outcome(record);
    if (outcome.kind == BT_ATTEMPT_RUNNING)
        return pass_on_wish(job, err);
    Bt__State state = state_after(job, outcome);
    record->exit_status = outcome.exit_status;
    /* A job that was refused may have been refused because the folder is another run's. */
    if (outcome.exit_status != BT_EXIT_BAD_INPUT)
        bt_progress_read_run(record);
    explain(record, state, outcome);
    return bt_ledger_move(ledger, record, state, err);
}

static void advance_jobs(bt_ledger *ledger, Bt__State state,
                         bt_status (*advance)(bt_ledger *, bt_active_job *, bt_error *))
{
    double now = bt_clock_seconds();
    bt_error err = {0};
    BT_EACH(job, ledger->queue) {
        if (job->record->state != state || now < job->retry_at ||
            advance(ledger, job, &err) == BT_OK)
            continue;
        bt_log(BT_LOG_WARNING, "job %" PRId64 ": %s; trying again soon", job->record->id,
               err.message);
        bt_job_set_text(&job->record->reason, bt_printable(err.message).text);
        job->retry_at = now + RETRY_SECONDS;
    }
    bt_ledger_drop_stopped(ledger);
}

void bt_scheduler_advance(bt_ledger *ledger)
{
    advance_jobs(ledger, BT__STATE__RUNNING, watch);
    advance_jobs(ledger, BT__STATE__QUEUED, launch);
}
