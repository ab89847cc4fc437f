#include "coordinator/daemon/job_table.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>

#include "base/clock.h"
#include "base/log.h"
#include "coordinator/daemon/rebuild.h"
#include "coordinator/daemon/reserve.h"
#include "coordinator/job/progress.h"

enum { SAVE_RETRY_SECONDS = 1 };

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

/* A wish that the store could not take is in the job's folder. */
static bt_status take_over(bt_ledger *ledger, Bt__Job *job, bt_error *err)
{
    if (job->wanted_state != BT__STATE__CANCELLED && bt_job_is_own(job)) {
        Bt__State wish = bt_wish_read(job->folder);
        job->wanted_state = wish == BT__STATE__RUNNING ? job->wanted_state : wish;
    }
    BT_TRY(err, bt_ledger_enqueue(ledger, job, err));
    bt_backup_ensure(ledger->home, job, bt_ledger_find_active(ledger, job->id)->submission);
    return BT_OK;
}

bt_status bt_ledger_open(bt_ledger *ledger, const bt_home *home, bt_lease *lease, bt_error *err)
{
    *ledger = (bt_ledger){home, .lease = lease};
    BT_TRY(err, bt_rebuild_open_store(home, &ledger->store, err));
    bt_job_list active = {0};
    bt_status status = bt_store_list(ledger->store, 0, &active, err);
    for (size_t i = 0; i < active.count && status == BT_OK; i++)
        status = take_over(ledger, active.items[i], err);
    bt_job_list_clear(&active);
    bt_reserve_fill(home);
    return status;
}

static Bt__Job **find_unsaved(const bt_ledger *ledger, int64_t id)
{
    BT_EACH(job, ledger->unsaved)
        if ((*job)->id == id)
            return job;
    return NULL;
}

static void forget_unsaved(bt_ledger *ledger, int64_t id)
{
    Bt__Job **job = find_unsaved(ledger, id);
    if (!job)
        return;
    bt_message_free(*job);
    *job = ledger->unsaved.items[--ledger->unsaved.count];
}

void bt_ledger_note_saved(bt_ledger *ledger, const Bt__Job *job)
{
    bt_backup_record(ledger->home, job);
    forget_unsaved(ledger, job->id);
}

static void retry_unsaved(bt_ledger *ledger)
{
    while (ledger->unsaved.count &&
           bt_store_save(ledger->store, ledger->unsaved.items[0], &(bt_error){0}) == BT_OK)
        bt_ledger_note_saved(ledger, ledger->unsaved.items[0]);
    ledger->save_at = bt_clock_seconds() + SAVE_RETRY_SECONDS;
}

/* The queue knows its jobs better than their folders do. */
static bt_status store_queue(const bt_ledger *ledger, bt_store *store, bt_error *err)
{
    BT_EACH(job, ledger->queue) {
        BT_TRY(err, bt_store_save(store, job->record, err));
        BT_TRY(err, bt_store_save_submission(store, job->record->id, job->submission, err));
    }
    return BT_OK;
}

static bt_status replace_store(bt_ledger *ledger, bt_error *err)
{
    bt_store *store = NULL;
    bt_status status = bt_rebuild_open_store(ledger->home, &store, err);
    if (status == BT_OK && (status = bt_store_begin(store, err)) == BT_OK)
        status = bt_store_finish(store, store_queue(ledger, store, err), err);
    bt_store_close(status == BT_OK ? ledger->store : store);
    if (status == BT_OK)
        ledger->store = store;
    return status;
}

bt_status bt_ledger_maintain(bt_ledger *ledger, bt_error *err)
{
    if (bt_store_is_lost(ledger->store))
        BT_TRY(err, replace_store(ledger, err));
    if (bt_clock_seconds() >= ledger->save_at)
        retry_unsaved(ledger);
    return BT_OK;
}

void bt_ledger_close(bt_ledger *ledger)
{
    retry_unsaved(ledger);
    bt_job_list_clear(&ledger->unsaved);
    BT_EACH(job, ledger->queue)
        bt_active_job_release(job);
    free(ledger->queue.items);
    bt_store_close(ledger->store);
}

static bt_status defer(bt_ledger *ledger, const Bt__Job *job, bt_error *err)
{
    bt_log(BT_LOG_WARNING, "job %" PRId64 " stops, and is stored later: %s", job->id, err->message);
    if (job->wanted_state != BT__STATE__RUNNING && bt_job_is_own(job))
        bt_wish_write(job->folder, job->wanted_state, &(bt_error){0});
    Bt__Job *copy = bt_message_copy(&job->base);
    forget_unsaved(ledger, job->id);
    if (copy && BT_PUSH(ledger->unsaved, copy))
        return BT_OK;
    bt_message_free(copy);
    return BT_OUT_OF_MEMORY(err);
}

bt_status bt_ledger_save(bt_ledger *ledger, Bt__Job *job, bt_error *err)
{
    bool stops = !bt_job_is_active(job) || job->wanted_state != BT__STATE__RUNNING;
    while (bt_store_save(ledger->store, job, err) != BT_OK) {
        if (!stops)
            return err->status;
        if (!bt_store_may_be_full(ledger->store) || !bt_reserve_spend(ledger->home))
            return defer(ledger, job, err);
    }
    bt_ledger_note_saved(ledger, job);
    return BT_OK;
}

bt_status bt_ledger_move(bt_ledger *ledger, Bt__Job *job, Bt__State state, bt_error *err)
{
    Bt__Job moved = *job;
    moved.state = state;
    moved.ended_at = bt_job_is_active(&moved) ? NAN : bt_clock_date();
    if (state == BT__STATE__RUNNING)
        moved.started_at = bt_clock_date();
    BT_TRY(err, bt_ledger_save(ledger, &moved, err));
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
        Bt__Job **unsaved = find_unsaved(ledger, (*job)->id);
        const Bt__Job *known = active ? active->record : unsaved ? *unsaved : NULL;
        Bt__Job *fresher = known ? bt_message_copy(&known->base) : NULL;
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
