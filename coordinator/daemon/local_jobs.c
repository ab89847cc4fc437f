#include "coordinator/daemon/local_jobs.h"

#include "coordinator/launchers/local.h"

enum { FAILED_STARTS_MAX = 3 };

/* The new state is stored first, so that no coordinator gives the same GPUs to another job. */
static bt_status start(bt_job_table *table, bt_active_job *job, bt_error *err)
{
    Bt__Job *record = job->record;
    bt_job_set_text(&record->reason, "");
    BT_TRY(err, bt_job_table_set_state(table, record, BT__STATE__RUNNING, err));
    job->failed_starts++;
    bt_strings environment = {0};
    if (record->gpu_count)
        bt_strings_add(&environment, "CUDA_VISIBLE_DEVICES=%s", record->gpus);
    if (bt_active_job_start_helper(job, BT_SUPERVISE_HERE, &environment, err) == BT_OK)
        return BT_OK;
    return bt_job_table_finish(table, job, BT__STATE__FAILED, BT_EXIT_FAILED, err->message, err);
}

/* The job's processes are gone. If the supervisor left no final status, they were killed or the
 * machine restarted. */
static bt_status handle_end(bt_job_table *table, bt_active_job *job, bt_error *err)
{
    if (bt_active_job_has_ended(job))
        return bt_job_table_accept_final_status(table, job, err);
    if (job->failed_starts < FAILED_STARTS_MAX)
        return bt_job_table_set_state(table, job->record, BT__STATE__QUEUED, err);
    return bt_job_table_finish(table, job, BT__STATE__FAILED, BT_EXIT_FAILED,
                               "its supervisor cannot start; see `bt logs`", err);
}

bt_status bt_local_job_advance(bt_job_table *table, bt_active_job *job, bt_error *err)
{
    const Bt__Job *record = job->record;
    if (record->state == BT__STATE__QUEUED && record->wanted_state != BT__STATE__RUNNING)
        return bt_job_table_stop_as_requested(table, job, err);
    if (record->state == BT__STATE__QUEUED)
        return bt_local_place(job, &table->queue) ? start(table, job, err) : BT_OK;
    /* The lock is checked first: once it is free, nothing in the folder changes. */
    bool is_alive = bt_job_helper_is_alive(record->folder);
    bt_active_job_refresh(job);
    return is_alive ? bt_active_job_forward_requested_state(job, err) : handle_end(table, job, err);
}
