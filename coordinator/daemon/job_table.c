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

bt_active_job *bt_job_table_find_active(const bt_job_table *table, int64_t id)
{
    BT_EACH(job, table->queue)
        if (job->record->id == id)
            return job;
    return NULL;
}

bt_status bt_job_table_enqueue(bt_job_table *table, const Bt__Job *record, bt_error *err)
{
    bt_active_job job = {0};
    BT_TRY(err, bt_job_store_load_submission(table->store, record->id, &job.submission, err));
    job.record = bt_message_copy(&record->base);
    if (job.record && BT_PUSH(table->queue, job))
        return BT_OK;
    bt_active_job_release(&job);
    return BT_OUT_OF_MEMORY(err);
}

void bt_job_table_drop_stopped(bt_job_table *table)
{
    size_t kept = 0;
    BT_EACH(job, table->queue) {
        if (bt_job_is_active(job->record))
            table->queue.items[kept++] = *job;
        else
            bt_active_job_release(job);
    }
    table->queue.count = kept;
}

/* A requested state that the database could not store is recovered from the job's folder. */
static bt_status take_over(bt_job_table *table, Bt__Job *job, bt_error *err)
{
    if (job->wanted_state != BT__STATE__CANCELLED && bt_job_is_own(job)) {
        Bt__State requested = bt_requested_state_read(job->folder);
        job->wanted_state = requested == BT__STATE__RUNNING ? job->wanted_state : requested;
    }
    BT_TRY(err, bt_job_table_enqueue(table, job, err));
    bt_backup_ensure(table->home, job, bt_job_table_find_active(table, job->id)->submission);
    return BT_OK;
}

bt_status bt_job_table_open(bt_job_table *table, const bt_home *home, bt_lease *lease,
                            bt_error *err)
{
    *table = (bt_job_table){home, .lease = lease};
    BT_TRY(err, bt_rebuild_open_store(home, &table->store, err));
    bt_job_list active = {0};
    bt_status status = bt_job_store_list(table->store, 0, &active, err);
    for (size_t i = 0; i < active.count && status == BT_OK; i++)
        status = take_over(table, active.items[i], err);
    bt_job_list_clear(&active);
    bt_reserve_fill(home);
    return status;
}

static Bt__Job **find_unsaved(const bt_job_table *table, int64_t id)
{
    BT_EACH(job, table->unsaved)
        if ((*job)->id == id)
            return job;
    return NULL;
}

static void forget_unsaved(bt_job_table *table, int64_t id)
{
    Bt__Job **job = find_unsaved(table, id);
    if (!job)
        return;
    bt_message_free(*job);
    *job = table->unsaved.items[--table->unsaved.count];
}

void bt_job_table_note_saved(bt_job_table *table, const Bt__Job *job)
{
    bt_backup_record(table->home, job);
    forget_unsaved(table, job->id);
}

static void retry_unsaved(bt_job_table *table)
{
    while (table->unsaved.count &&
           bt_job_store_save(table->store, table->unsaved.items[0], &(bt_error){0}) == BT_OK)
        bt_job_table_note_saved(table, table->unsaved.items[0]);
    table->save_at = bt_clock_seconds() + SAVE_RETRY_SECONDS;
}

/* The records in memory are newer than those that were rebuilt from the jobs' folders. */
static bt_status store_queue(const bt_job_table *table, bt_job_store *store, bt_error *err)
{
    BT_EACH(job, table->queue) {
        BT_TRY(err, bt_job_store_save(store, job->record, err));
        BT_TRY(err, bt_job_store_save_submission(store, job->record->id, job->submission, err));
    }
    return BT_OK;
}

static bt_status replace_store(bt_job_table *table, bt_error *err)
{
    bt_job_store *store = NULL;
    bt_status status = bt_rebuild_open_store(table->home, &store, err);
    if (status == BT_OK && (status = bt_job_store_begin(store, err)) == BT_OK)
        status = bt_job_store_finish(store, store_queue(table, store, err), err);
    bt_job_store_close(status == BT_OK ? table->store : store);
    if (status == BT_OK)
        table->store = store;
    return status;
}

bt_status bt_job_table_maintain(bt_job_table *table, bt_error *err)
{
    if (bt_job_store_is_lost(table->store))
        BT_TRY(err, replace_store(table, err));
    if (bt_clock_seconds() >= table->save_at)
        retry_unsaved(table);
    return BT_OK;
}

void bt_job_table_close(bt_job_table *table)
{
    retry_unsaved(table);
    bt_job_list_clear(&table->unsaved);
    BT_EACH(job, table->queue)
        bt_active_job_release(job);
    free(table->queue.items);
    bt_job_store_close(table->store);
}

static bt_status defer(bt_job_table *table, const Bt__Job *job, bt_error *err)
{
    bt_log(BT_LOG_WARNING, "job %" PRId64 " stops, and is stored later: %s", job->id, err->message);
    if (job->wanted_state != BT__STATE__RUNNING && bt_job_is_own(job))
        bt_requested_state_write(job->folder, job->wanted_state, &(bt_error){0});
    Bt__Job *copy = bt_message_copy(&job->base);
    forget_unsaved(table, job->id);
    if (copy && BT_PUSH(table->unsaved, copy))
        return BT_OK;
    bt_message_free(copy);
    return BT_OUT_OF_MEMORY(err);
}

bt_status bt_job_table_save(bt_job_table *table, Bt__Job *job, bt_error *err)
{
    bool stops = !bt_job_is_active(job) || job->wanted_state != BT__STATE__RUNNING;
    while (bt_job_store_save(table->store, job, err) != BT_OK) {
        if (!stops)
            return err->status;
        if (!bt_job_store_may_be_full(table->store) || !bt_reserve_spend(table->home))
            return defer(table, job, err);
    }
    bt_job_table_note_saved(table, job);
    return BT_OK;
}

bt_status bt_job_table_set_state(bt_job_table *table, Bt__Job *job, Bt__State state, bt_error *err)
{
    Bt__Job moved = *job;
    moved.state = state;
    moved.ended_at = bt_job_is_active(&moved) ? NAN : bt_clock_date();
    if (state == BT__STATE__RUNNING)
        moved.started_at = bt_clock_date();
    BT_TRY(err, bt_job_table_save(table, &moved, err));
    *job = moved;
    bt_log(BT_LOG_INFO, "job %" PRId64 ": %s%s%s", job->id, bt_state_name(state),
           *job->reason ? ": " : "", job->reason);
    return BT_OK;
}

bt_status bt_job_table_finish(bt_job_table *table, bt_active_job *job, Bt__State state,
                              int exit_status, const char *reason, bt_error *err)
{
    Bt__Job *record = job->record;
    record->exit_status = exit_status;
    bt_job_set_text(&record->reason, bt_printable(reason).text);
    /* After bad input the run folder may be another run's, so its progress is not read. */
    if (bt_job_is_own(record) && record->attempts && exit_status != BT_EXIT_BAD_INPUT)
        bt_progress_read_run(record);
    if (state == BT__STATE__SUCCEEDED)
        record->step = record->steps = BT_MAX(record->step, record->steps);
    return bt_job_table_set_state(table, record, state, err);
}

bt_status bt_job_table_stop_as_requested(bt_job_table *table, bt_active_job *job, bt_error *err)
{
    Bt__State wanted = job->record->wanted_state;
    return bt_job_table_finish(table, job, wanted, BT_EXIT_STOPPED, bt_stop_reason(wanted), err);
}

bt_status bt_job_table_accept_final_status(bt_job_table *table, bt_active_job *job, bt_error *err)
{
    const bt_job_status *last = job->job_status;
    if (job->record->wanted_state == BT__STATE__CANCELLED && last->state != BT__STATE__SUCCEEDED)
        return bt_job_table_stop_as_requested(table, job, err);
    return bt_job_table_finish(table, job, last->state, (int)last->exit_status, last->reason, err);
}

static void freshen(const bt_job_table *table, bt_job_list *jobs)
{
    BT_EACH(job, *jobs) {
        const bt_active_job *active =
            bt_job_is_active(*job) ? bt_job_table_find_active(table, (*job)->id) : NULL;
        Bt__Job **unsaved = find_unsaved(table, (*job)->id);
        const Bt__Job *known = active ? active->record : unsaved ? *unsaved : NULL;
        Bt__Job *fresher = known ? bt_message_copy(&known->base) : NULL;
        if (fresher) {
            bt_message_free(*job);
            *job = fresher;
        }
    }
}

bt_status bt_job_table_find(bt_job_table *table, int64_t id, bt_job_list *jobs, bt_error *err)
{
    BT_TRY(err, bt_job_store_find(table->store, id, jobs, err));
    if (!jobs->count)
        return BT_FAIL(err, BT_BAD_INPUT, "there is no job %" PRId64 "; `bt jobs` lists them", id);
    freshen(table, jobs);
    return BT_OK;
}

bt_status bt_job_table_list(bt_job_table *table, int64_t limit, bt_job_list *jobs, bt_error *err)
{
    BT_TRY(err, bt_job_store_list(table->store, limit, jobs, err));
    freshen(table, jobs);
    return BT_OK;
}
