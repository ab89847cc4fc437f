#include "coordinator/daemon/local_jobs.h"

#include "coordinator/launchers/local.h"

enum { FUTILE_STARTS_MAX = 3 };

/* The move is stored first, so that no coordinator gives the same GPUs to another job. */
static bt_status start(bt_ledger *ledger, bt_active_job *job, bt_error *err)
{
    Bt__Job *record = job->record;
    bt_job_set_text(&record->reason, "");
    BT_TRY(err, bt_ledger_move(ledger, record, BT__STATE__RUNNING, err));
    job->futile_starts++;
    bt_strings environment = {0};
    if (record->gpu_count)
        bt_strings_add(&environment, "CUDA_VISIBLE_DEVICES=%s", record->gpus);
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

bt_status bt_local_job_advance(bt_ledger *ledger, bt_active_job *job, bt_error *err)
{
    const Bt__Job *record = job->record;
    if (record->state == BT__STATE__QUEUED && record->wanted_state != BT__STATE__RUNNING)
        return bt_ledger_grant_wish(ledger, job, err);
    if (record->state == BT__STATE__QUEUED)
        return bt_local_place(job, &ledger->queue) ? start(ledger, job, err) : BT_OK;
    /* The lock comes first: once it is free, nothing in the folder changes. */
    bool is_alive = bt_job_helper_is_alive(record->folder);
    bt_active_job_refresh(job);
    return is_alive ? bt_active_job_pass_on_wish(job, err) : outlive(ledger, job, err);
}
