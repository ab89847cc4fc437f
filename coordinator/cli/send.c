#include "coordinator/cli/send.h"

#include <inttypes.h>

#include "base/log.h"
#include "coordinator/cli/client.h"
#include "coordinator/cli/remote_client.h"
#include "coordinator/cli/secrets.h"
#include "coordinator/daemon/submissions.h"

bt_status bt_draft_send(bt_draft *draft, bt_error *err)
{
    bool is_guest;
    BT_TRY(err, bt_client_is_guest(&is_guest, err));
    BT_TRY(err, is_guest ? bt_guest_submit(draft, err)
                         : bt_client_call_for_job(&BT_REQUEST(SUBMIT, .submit = &draft->message),
                                                  &draft->job, err));
    bt_secrets_save(draft->spec);
    return BT_OK;
}

static bt_status check_against_active_jobs(const bt_draft *drafts, size_t count, bt_error *err)
{
    Bt__JobQuery query = BT__JOB_QUERY__INIT;
    query.limit = 1;
    Bt__Reply *reply;
    BT_TRY(err, bt_client_call(&BT_REQUEST(QUERY, .query = &query), &reply, err));
    bt_status status = BT_OK;
    for (size_t j = 0; j < reply->n_jobs; j++)
        for (size_t i = 0; i < count && status == BT_OK; i++)
            status = bt_job_is_own(reply->jobs[j])
                         ? bt_job_check_apart(reply->jobs[j], drafts[i].spec->output, err)
                         : BT_OK;
    bt_message_free(reply);
    return status;
}

static bt_status cancel(bt_draft *draft, bool is_guest, bt_error *err)
{
    Bt__Stop stop = BT__STOP__INIT;
    stop.id = draft->job->id;
    stop.for_good = true;
    BT_TRY(err, bt_client_call_for_job(&BT_REQUEST(STOP, .stop = &stop), &draft->job, err));
    return is_guest ? bt_guest_stop(draft->job, err) : BT_OK;
}

/* For a guest, who runs sbatch for each job, and for a sweep too large for one request. */
static bt_status send_one_by_one(bt_draft *drafts, size_t count, bool is_guest, bt_error *err)
{
    BT_TRY(err, check_against_active_jobs(drafts, count, err));
    size_t sent = 0;
    while (sent < count && bt_draft_send(&drafts[sent], err) == BT_OK)
        sent++;
    if (sent == count)
        return BT_OK;
    for (size_t i = 0; i < sent; i++) {
        bt_error failure = {0};
        if (cancel(&drafts[i], is_guest, &failure) != BT_OK)
            return BT_FAIL(err, err->status,
                           "%s; %zu jobs of the sweep, from job %" PRId64
                           " on, could not be cancelled: %s",
                           err->message, sent - i, drafts[i].job->id, failure.message);
    }
    if (sent)
        bt_log(BT_LOG_WARNING, "the %zu jobs of the sweep that were queued are cancelled", sent);
    return err->status;
}

static bt_status take_jobs(bt_draft *drafts, size_t count, const Bt__Reply *reply, bt_error *err)
{
    if (reply->n_jobs != count)
        return BT_FAIL(err, BT_FAILED, "the coordinator's answer lacks the jobs");
    for (size_t i = 0; i < count; i++) {
        if (!(drafts[i].job = bt_message_copy(&reply->jobs[i]->base)))
            return BT_OUT_OF_MEMORY(err);
        bt_secrets_save(drafts[i].spec);
    }
    return BT_OK;
}

bt_status bt_sweep_send(bt_draft *drafts, size_t count, bt_error *err)
{
    bool is_guest;
    BT_TRY(err, bt_client_is_guest(&is_guest, err));
    Bt__Submission *jobs[BT_SWEEP_JOBS_MAX];
    Bt__Sweep sweep = {PROTOBUF_C_MESSAGE_INIT(&bt__sweep__descriptor), count, jobs};
    size_t variables = drafts->message.n_environment;
    for (size_t i = 0; i < count; i++) {
        jobs[i] = &drafts[i].message;
        jobs[i]->n_environment = i ? 0 : variables;
    }
    const Bt__Request request = BT_REQUEST(SWEEP, .sweep = &sweep);
    Bt__Reply *reply = NULL;
    bool goes_whole = !is_guest && bt_client_can_send(&request);
    bt_status status = goes_whole ? bt_client_call(&request, &reply, err) : BT_OK;
    for (size_t i = 0; i < count; i++)
        jobs[i]->n_environment = variables;
    if (!goes_whole)
        return send_one_by_one(drafts, count, is_guest, err);
    BT_TRY(err, status);
    status = take_jobs(drafts, count, reply, err);
    bt_message_free(reply);
    return status;
}
