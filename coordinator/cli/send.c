#include "coordinator/cli/send.h"

#include <inttypes.h>

#include "base/log.h"
#include "coordinator/cli/client.h"
#include "coordinator/cli/remote_client.h"
#include "coordinator/cli/secrets.h"
#include "coordinator/daemon/submissions.h"

/* A placeholder spec has no run folder to save them for. */
static void save_secrets(const bt_submission *submission)
{
    if (submission->spec && !submission->deferred && !submission->message.n_command)
        bt_secrets_save(submission->spec);
}

bt_status bt_submission_send(bt_submission *submission, bt_error *err)
{
    bool is_remote;
    BT_TRY(err, bt_client_is_remote(&is_remote, err));
    BT_TRY(err, is_remote
                    ? bt_remote_client_submit(submission, err)
                    : bt_client_call_for_job(&BT_REQUEST(SUBMIT, .submit = &submission->message),
                                             &submission->job, err));
    save_secrets(submission);
    return BT_OK;
}

static bt_status check_against_active_jobs(const bt_submission *submissions, size_t count,
                                           bt_error *err)
{
    Bt__JobQuery query = BT__JOB_QUERY__INIT;
    query.limit = 1;
    Bt__Reply *reply;
    BT_TRY(err, bt_client_call(&BT_REQUEST(QUERY, .query = &query), &reply, err));
    bt_status status = BT_OK;
    for (size_t j = 0; j < reply->n_jobs; j++)
        for (size_t i = 0; i < count && status == BT_OK; i++)
            status = bt_job_is_own(reply->jobs[j])
                         ? bt_job_check_apart(reply->jobs[j], submissions[i].spec->output, err)
                         : BT_OK;
    bt_message_free(reply);
    return status;
}

static bt_status cancel(bt_submission *submission, bool is_remote, bt_error *err)
{
    Bt__Stop stop = BT__STOP__INIT;
    stop.id = submission->job->id;
    stop.for_good = true;
    BT_TRY(err, bt_client_call_for_job(&BT_REQUEST(STOP, .stop = &stop), &submission->job, err));
    return is_remote ? bt_remote_client_stop(submission->job, err) : BT_OK;
}

/* For a remote client, which runs sbatch for each job, and for a sweep too large for one request.
 */
static bt_status send_one_by_one(bt_submission *submissions, size_t count, bool is_remote,
                                 bt_error *err)
{
    if (!submissions->deferred)
        BT_TRY(err, check_against_active_jobs(submissions, count, err));
    size_t sent = 0;
    while (sent < count && bt_submission_send(&submissions[sent], err) == BT_OK)
        sent++;
    if (sent == count)
        return BT_OK;
    for (size_t i = 0; i < sent; i++) {
        bt_error failure = {0};
        if (cancel(&submissions[i], is_remote, &failure) != BT_OK)
            return BT_FAIL(err, err->status,
                           "%s; %zu jobs of the sweep, from job %" PRId64
                           " on, could not be cancelled: %s",
                           err->message, sent - i, submissions[i].job->id, failure.message);
    }
    if (sent)
        bt_log(BT_LOG_WARNING, "the %zu jobs of the sweep that were queued are cancelled", sent);
    return err->status;
}

static bt_status take_jobs(bt_submission *submissions, size_t count, const Bt__Reply *reply,
                           bt_error *err)
{
    if (reply->n_jobs != count)
        return BT_FAIL(err, BT_FAILED, "the coordinator's answer lacks the jobs");
    for (size_t i = 0; i < count; i++) {
        if (!(submissions[i].job = bt_message_copy(&reply->jobs[i]->base)))
            return BT_OUT_OF_MEMORY(err);
        save_secrets(&submissions[i]);
    }
    return BT_OK;
}

bt_status bt_sweep_send(bt_submission *submissions, size_t count, bt_error *err)
{
    bool is_remote;
    BT_TRY(err, bt_client_is_remote(&is_remote, err));
    Bt__Submission *jobs[BT_SWEEP_JOBS_MAX];
    Bt__Sweep sweep = {PROTOBUF_C_MESSAGE_INIT(&bt__sweep__descriptor), count, jobs};
    size_t variables = submissions->message.n_environment;
    for (size_t i = 0; i < count; i++) {
        jobs[i] = &submissions[i].message;
        jobs[i]->n_environment = i ? 0 : variables;
    }
    const Bt__Request request = BT_REQUEST(SWEEP, .sweep = &sweep);
    Bt__Reply *reply = NULL;
    bool goes_whole = !is_remote && bt_client_can_send(&request);
    bt_status status = goes_whole ? bt_client_call(&request, &reply, err) : BT_OK;
    for (size_t i = 0; i < count; i++)
        jobs[i]->n_environment = variables;
    if (!goes_whole)
        return send_one_by_one(submissions, count, is_remote, err);
    BT_TRY(err, status);
    status = take_jobs(submissions, count, reply, err);
    bt_message_free(reply);
    return status;
}
