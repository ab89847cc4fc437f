#include "coordinator/ledger.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>

#include "base/log.h"
#include "coordinator/progress.h"

bt_active_job *bt_ledger_find_active(const bt_ledger *ledger, int64_t id)
{
    BT_EACH(job, ledger->queue)
        if (job->record->id == id)
            return job;
    return NULL;
}

static void release(bt_active_job *job)
{
    bt_message_free(job->record);
    bt_message_free(job->submission);
}

bt_status bt_ledger_enqueue(bt_ledger *ledger, const Bt__Job *record, bt_error *err)
{
    bt_active_job job = {0};
    BT_TRY(err, bt_store_load_submission(ledger->store, record->id, &job.submission, err));
    job.record = bt_job_copy(record);
    if (job.record && BT_PUSH(ledger->queue, job))
        return BT_OK;
    release(&job);
    return BT_OUT_OF_MEMORY(err);
}

void bt_ledger_drop_stopped(bt_ledger *ledger)
{
    size_t kept = 0;
    BT_EACH(job, ledger->queue) {
        if (bt_job_is_active(job->record))
            ledger->queue.items[kept++] = *job;
        else
            release(job);
    }
    ledger->queue.count = kept;
}

bt_status bt_ledger_open(bt_ledger *ledger, const bt_home *home, bt_error *err)
{
    *ledger = (bt_ledger){.home = home};
    BT_TRY(err, bt_store_open(bt_path_format("%s/jobs.sqlite", home->folder.text).text,
                              &ledger->store, err));
    bt_job_list active = {0};
    bt_status status = bt_store_list(ledger->store, 0, &active, err);
    for (size_t i = 0; i < active.count && status == BT_OK; i++) {
        if (active.items[i]->state == BT__STATE__RUNNING)
            bt_progress_read_run(active.items[i]);
        status = bt_ledger_enqueue(ledger, active.items[i], err);
    }
    bt_job_list_clear(&active);
    return status;
}

void bt_ledger_close(bt_ledger *ledger)
{
    BT_EACH(job, ledger->queue)
        release(job);
    free(ledger->queue.items);
    bt_store_close(ledger->store);
}

bt_status bt_ledger_move(bt_ledger *ledger, Bt__Job *job, Bt__State state, bt_error *err)
{
    Bt__Job moved = *job;
    moved.state = state;
    moved.ended_at = bt_job_is_active(&moved) ? NAN : bt_job_clock();
    if (isnan(job->submitted_at))
        moved.submitted_at = bt_job_clock();
    if (state == BT__STATE__RUNNING) {
        moved.attempts++;
        moved.started_at = bt_job_clock();
    }
    BT_TRY(err, bt_store_save(ledger->store, &moved, err));
    *job = moved;
    bt_log(BT_LOG_INFO, "job %" PRId64 ": %s%s%s", job->id, bt_state_name(state),
           *job->reason ? ": " : "", job->reason);
    return BT_OK;
}

static void freshen(const bt_ledger *ledger, bt_job_list *jobs)
{
    BT_EACH(job, *jobs) {
        const bt_active_job *active =
            bt_job_is_active(*job) ? bt_ledger_find_active(ledger, (*job)->id) : NULL;
        Bt__Job *fresher = active ? bt_job_copy(active->record) : NULL;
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
