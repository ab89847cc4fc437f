#include "coordinator/daemon/waiting_jobs.h"

#include <inttypes.h>

#include "base/clock.h"
#include "coordinator/daemon/submissions.h"

/* Each helper plans a job, and a sweep may release a thousand at once on a login node. */
enum { HELPERS_MAX = 4, FAILED_STARTS_MAX = 3, PAUSED_CHECK_SECONDS = 1 };

static bt_status find_state(bt_job_table *table, int64_t id, Bt__State *state, bt_error *err)
{
    const bt_active_job *active = bt_job_table_find_active(table, id);
    if (active) {
        *state = active->record->state;
        return BT_OK;
    }
    bt_job_list found = {0};
    bt_status status = bt_job_table_find(table, id, &found, err);
    if (status == BT_OK)
        *state = found.items[0]->state;
    bt_job_list_clear(&found);
    return status;
}

static bt_status release(bt_job_table *table, bt_active_job *job, const Bt__Submission *resolved,
                         bt_error *err)
{
    bt_status status = bt_submit_release(table, job, resolved, err);
    if (status != BT_BAD_INPUT)
        return status;
    return bt_job_table_finish(table, job, BT__STATE__FAILED, BT_EXIT_BAD_INPUT, err->message, err);
}

static int count_helpers(const bt_job_table *table)
{
    int count = 0;
    BT_EACH(job, table->queue)
        count += job->submission->after && job->failed_starts > 0 && bt_job_is_active(job->record);
    return count;
}

/* No helper is running, so what the last one left in the folder is complete. */
static bt_status resolve(bt_job_table *table, bt_active_job *job, bt_error *err)
{
    Bt__Submission *resolved =
        bt_record_read(bt_job_resolved_path(job->record->folder).text, &bt__submission__descriptor);
    if (resolved) {
        bt_status status = release(table, job, resolved, err);
        bt_message_free(resolved);
        return status;
    }
    bt_active_job_refresh(job);
    if (bt_active_job_has_ended(job))
        return bt_job_table_accept_final_status(table, job, err);
    if (job->failed_starts >= FAILED_STARTS_MAX)
        return bt_job_table_finish(table, job, BT__STATE__FAILED, BT_EXIT_FAILED,
                                   "its spec could not be checked; see `bt logs`", err);

    /* A coordinator that was killed while it released the job may have cleared the folder. */
    BT_TRY(err, bt_record_write(bt_job_deferred_path(job->record->folder).text,
                                &job->submission->deferred->base, BT_RECORD_VOLATILE, err));
    job->failed_starts++;
    return bt_active_job_start_helper(job, BT_RESOLVE_SPEC, &(bt_strings){0}, err);
}

bt_status bt_waiting_job_advance(bt_job_table *table, bt_active_job *job, bt_error *err)
{
    int64_t after = job->submission->after;
    if (job->record->wanted_state != BT__STATE__RUNNING &&
        !bt_job_helper_is_alive(job->record->folder))
        return bt_job_table_stop_as_requested(table, job, err);
    Bt__State state = BT__STATE__SUCCEEDED;
    if (!job->is_dependency_met)
        BT_TRY(err, find_state(table, after, &state, err));
    if (state == BT__STATE__FAILED || state == BT__STATE__CANCELLED) {
        bt_path reason = bt_path_format(
            state == BT__STATE__FAILED
                ? "job %" PRId64
                  ", which it waited for, has failed; resume that job, and then this one"
                : "job %" PRId64 ", which it waited for, was cancelled; submit this one again",
            after);
        return bt_job_table_finish(table, job, BT__STATE__FAILED, BT_EXIT_FAILED, reason.text, err);
    }
    if (state != BT__STATE__SUCCEEDED) {
        bt_job_set_text(&job->record->reason,
                        bt_path_format("waiting for job %" PRId64 " to succeed", after).text);
        job->check_at = state == BT__STATE__PAUSED ? bt_clock_seconds() + PAUSED_CHECK_SECONDS : 0;
        return BT_OK;
    }
    job->is_dependency_met = true;
    if (!job->submission->deferred)
        return release(table, job, NULL, err);
    bt_job_set_text(&job->record->reason, "checking its spec and inputs");
    if ((!job->failed_starts && count_helpers(table) >= HELPERS_MAX) ||
        bt_job_helper_is_alive(job->record->folder))
        return BT_OK;
    return resolve(table, job, err);
}
