#include "coordinator/cli/remote_client.h"

#include <time.h>
#include <unistd.h>

#include "coordinator/cli/client.h"
#include "coordinator/launchers/slurm/commands.h"

static bt_status launch(const Bt__Submission *message, const Bt__Reply *reply, bt_error *err)
{
    const char *folder = message->folder;
    BT_TRY(err, bt_job_folder_prepare(folder, message, err));
    BT_TRY(err, bt_job_folder_register(folder, message, reply->jobs[0]->id, reply->network_address,
                                       err));
    return bt_slurm_submit_folder(folder, err);
}

static bt_status tell_outcome(bt_submission *submission, const Bt__Reply *reply, bt_status launched,
                              bt_error *failure)
{
    bt_slurm_id id = bt_slurm_id_read(reply->jobs[0]->folder);
    bt_job_status job_status = BT__STANDING__INIT;
    job_status.slurm_id = id.text;
    if (launched != BT_OK) {
        job_status.state = BT__STATE__FAILED;
        job_status.exit_status = bt_exit_status(launched);
        job_status.reason = failure->message;
    }
    Bt__Report report = BT__REPORT__INIT;
    report.job = reply->jobs[0]->id;
    report.token = submission->token.text;
    report.kind_case = BT__REPORT__KIND_STANDING;
    report.standing = &job_status;
    bt_status streamed =
        bt_client_call_for_job(&BT_REQUEST(LAUNCHED, .launched = &report), &submission->job,
                               launched == BT_OK ? failure : &(bt_error){0});
    return launched == BT_OK ? streamed : launched;
}

bt_status bt_remote_client_submit(bt_submission *submission, bt_error *err)
{
    bt_path folder = submission->job ? bt_path_format("%s", submission->job->folder)
                                     : bt_path_format("%s/jobs/%lld-%d", submission->spec->output,
                                                      (long long)time(NULL), (int)getpid());
    Bt__Submission message = submission->message;
    message.folder = folder.text;
    Bt__Submission without_secrets = message;
    without_secrets.n_environment = 0;
    without_secrets.spec = submission->spec_text;
    Bt__Reply *reply;
    BT_TRY(err, bt_client_call(&BT_REQUEST(SUBMIT, .submit = &without_secrets), &reply, err));
    bt_status status = reply->n_jobs == 1
                           ? tell_outcome(submission, reply, launch(&message, reply, err), err)
                           : BT_FAIL(err, BT_FAILED, "the coordinator's answer lacks the job");
    bt_message_free(reply);
    return status;
}

bt_status bt_remote_client_stop(const Bt__Job *job, bt_error *err)
{
    if (!bt_job_is_active(job) || !bt_folder_exists(job->folder))
        return BT_OK;
    BT_TRY(err, bt_requested_state_write(job->folder, job->wanted_state, err));
    bt_slurm_id id = bt_slurm_id_read(job->folder);
    if (*id.text)
        bt_slurm_cancel_pending(id);
    return BT_OK;
}
