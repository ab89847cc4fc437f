#include "coordinator/ledger.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>

#include "base/clock.h"
#include "base/log.h"
#include "coordinator/progress.h"

bt_active_job *bt_ledger_find_active(const bt_ledger *ledger, int64_t id)
{
    BT_EACH(job, ledger->queue)
        if (job->record->id == id)
            return job;
    return NULL;
}

bt_status bt_ledger_enqueue(bt_ledger *ledger, const Bt__Job *record, bt_error *err)
{
    bt_active_job job = {0};
    BT_TRY(err, bt_store_load_submission(ledger->store, record->id, &job.submission, err));
    job.record = bt_message_copy(&record->base);
    if (job.record && BT_PUSH(ledger->queue, job))
        return BT_OK;
    bt_active_job_release(&job);
    return BT_OUT_OF_MEMORY(err);
}

void bt_ledger_drop_stopped(bt_ledger *ledger)
{
    size_t kept = 0;
    BT_EACH(job, ledger->queue) {
        if (bt_job_is_active(job->record))
            ledger->queue.items[kept++] = *job;
        else
            bt_active_job_release(job);
    }
    ledger->queue.count = kept;
}

bt_status bt_ledger_open(bt_ledger *ledger, const bt_home *home, const char *network_address,
                         bt_error *err)
{
    *ledger = (bt_ledger){home, .network_address = network_address};
    BT_TRY(err, bt_store_open(bt_path_format("%s/jobs.sqlite", home->folder.text).text,
                              &ledger->store, err));
    bt_job_list active = {0};
    bt_status status = bt_store_list(ledger->store, 0, &active, err);
    for (size_t i = 0; i < active.count && status == BT_OK; i++)
        status = bt_ledger_enqueue(ledger, active.items[i], err);
    bt_job_list_clear(&active);
    return status;
}

void bt_ledger_close(bt_ledger *ledger)
{
    BT_EACH(job, ledger->queue)
        bt_active_job_release(job);
    free(ledger->queue.items);
    bt_store_close(ledger->store);
}

bt_status bt_ledger_move(bt_ledger *ledger, Bt__Job *job, Bt__State state, bt_error *err)
{
    Bt__Job moved = *job;
    moved.state = state;
    moved.ended_at = bt_job_is_active(&moved) ? NAN : bt_clock_date();
    if (isnan(job->submitted_at))
        moved.submitted_at = bt_clock_date();
    if (state == BT__STATE__RUNNING)
        moved.started_at = bt_clock_date();
    BT_TRY(err, bt_store_save(ledger->store, &moved, err));
    *job = moved;
    bt_log(BT_LOG_INFO, "job %" PRId64 ": %s%s%s", job->id, bt_state_name(state),
           *job->reason ? ": " : "", job->reason);
    return BT_OK;
}

bt_status bt_ledger_settle(bt_ledger *ledger, bt_active_job *job, Bt__State state, int exit_status,
                           const char *reason, bt_error *err)
{
    Bt__Job *record = job->record;
    record->exit_status = exit_status;
    bt_job_set_text(&record->reason, bt_printable(reason).text);
    /* A job that was refused may have been refused because the folder is another run's. */
    if (bt_job_is_own(record) && record->attempts && exit_status != BT_EXIT_BAD_INPUT)
        bt_progress_read_run(record);
    if (state == BT__STATE__SUCCEEDED)
        record->step = BT_MAX(record->step, record->steps);
    return bt_ledger_move(ledger, record, state, err);
}

bt_status bt_ledger_grant_wish(bt_ledger *ledger, bt_active_job *job, bt_error *err)
{
    Bt__State wanted = job->record->wanted_state;
    return bt_ledger_settle(ledger, job, wanted, BT_EXIT_STOPPED, bt_stop_reason(wanted), err);
}

bt_status bt_ledger_accept_ending(bt_ledger *ledger, bt_active_job *job, bt_error *err)
{
    const Bt__Standing *last = job->standing;
    if (job->record->wanted_state == BT__STATE__CANCELLED && last->state != BT__STATE__SUCCEEDED)
        return bt_ledger_grant_wish(ledger, job, err);
    return bt_ledger_settle(ledger, job, last->state, (int)last->exit_status, last->reason, err);
}

static void freshen(const bt_ledger *ledger, bt_job_list *jobs)
{
    BT_EACH(job, *jobs) {
        const bt_active_job *active =
            bt_job_is_active(*job) ? bt_ledger_find_active(ledger, (*job)->id) : NULL;
        Bt__Job *fresher = active ? bt_message_copy(&active->record->base) : NULL;
        if (fresher) {
            bt_message_free(*job);
            *job = fresher;
        }
    }
}

bt_status bt_ledger_find(bt_ledger *ledger, int64_t id, bt_job_list *jobs, bt_error *err)
{
    BT_TRY(err, bt_store_find(ledger->store, id, jobs, err));
    if (!jobs->count)
        return BT_FAIL(err, BT_BAD_INPUT, "there is no job %" PRId64 "; `bt jobs` lists them", id);
    freshen(ledger, jobs);
    return BT_OK;
}

bt_status bt_ledger_list(bt_ledger *ledger, int64_t limit, bt_job_list *jobs, bt_error *err)
{
    BT_TRY(err, bt_store_list(ledger->store, limit, jobs, err));
    freshen(ledger, jobs);
    return BT_OK;
}
