#include "coordinator/daemon/requests.h"

#include <inttypes.h>
#include <unistd.h>

#include "coordinator/daemon/submissions.h"

static bt_status want(bt_job_table *table, Bt__Job *job, Bt__State wanted, bt_error *err)
{
    if (job->state == wanted || job->wanted_state == wanted)
        return BT_OK;
    if (job->wanted_state == BT__STATE__CANCELLED ||
        (!bt_job_is_active(job) && job->state != BT__STATE__PAUSED))
        return BT_FAIL(err, BT_BAD_INPUT, "job %" PRId64 " has already %s", job->id,
                       job->wanted_state == BT__STATE__CANCELLED ? "been cancelled"
                                                                 : bt_state_name(job->state));
    Bt__State before = job->wanted_state;
    job->wanted_state = wanted;
    bt_job_set_text(&job->reason, bt_stop_reason(wanted));
    bt_status status = bt_job_is_active(job) ? bt_job_table_save(table, job, err)
                                             : bt_job_table_set_state(table, job, wanted, err);
    if (status != BT_OK)
        job->wanted_state = before;
    return status;
}

static bt_status stop_job(bt_job_table *table, int64_t uid, const Bt__Stop *stop, bt_job_list *jobs,
                          bt_error *err)
{
    BT_TRY(err, bt_job_table_find(table, stop->id, jobs, err));
    BT_TRY(err, bt_job_check_owner(jobs->items[0], uid, err));
    bt_active_job *active = bt_job_table_find_active(table, stop->id);
    BT_TRY(err, want(table, active ? active->record : jobs->items[0],
                     stop->for_good ? BT__STATE__CANCELLED : BT__STATE__PAUSED, err));
    if (active)
        active->check_at = 0;
    bt_job_list_clear(jobs);
    return bt_job_table_find(table, stop->id, jobs, err);
}

void bt_request_take_report(bt_job_table *table, const Bt__Report *report)
{
    bt_active_job *job = bt_job_table_find_active(table, report->job);
    if (job)
        bt_active_job_take_report(job, report);
}

/* The Slurm id is stored, since a job that is still pending cannot tell the next coordinator. */
static bt_status note_launch(bt_job_table *table, const Bt__Report *report, bt_job_list *jobs,
                             bt_error *err)
{
    bt_active_job *job = bt_job_table_find_active(table, report->job);
    if (job && !job->job_status) {
        bt_active_job_take_report(job, report);
        BT_TRY(err, bt_job_table_save(table, job->record, err));
    }
    return bt_job_table_find(table, report->job, jobs, err);
}

bt_status bt_request_answer(bt_job_table *table, int64_t uid, const Bt__Request *request,
                            bt_job_list *jobs, bt_error *err)
{
    switch (request->kind_case) {
    case BT__REQUEST__KIND_SUBMIT:
        return bt_submit_job(table, uid, request->submit, jobs, err);
    case BT__REQUEST__KIND_SWEEP:
        return bt_submit_sweep(table, uid, request->sweep, jobs, err);
    case BT__REQUEST__KIND_STOP:
        return stop_job(table, uid, request->stop, jobs, err);
    case BT__REQUEST__KIND_QUERY:
        if (request->query->id)
            return bt_job_table_find(table, request->query->id, jobs, err);
        return bt_job_table_list(table, request->query->limit ? request->query->limit : -1, jobs,
                                 err);
    case BT__REQUEST__KIND_LAUNCHED:
        return note_launch(table, request->launched, jobs, err);
    case BT__REQUEST__KIND_DESCRIBE:
        return BT_OK;
    case BT__REQUEST__KIND_SHUT_DOWN:
        return uid == geteuid()
                   ? BT_OK
                   : BT_FAIL(err, BT_BAD_INPUT, "only its own account may stop the coordinator");
    default:
        return BT_FAIL(err, BT_BAD_INPUT,
                       "the coordinator does not know this request; after an upgrade, restart it "
                       "with `bt coordinator stop`");
    }
}
