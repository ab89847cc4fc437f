#include "coordinator/cli/remote_client.h"

#include <time.h>
#include <unistd.h>

#include "coordinator/cli/client.h"
#include "coordinator/launchers/slurm/commands.h"

static bt_status launch(const Bt__Submission *submission, const Bt__Reply *reply, bt_error *err)
{
    const char *folder = submission->folder;
    BT_TRY(err, bt_job_folder_prepare(folder, submission, err));
    BT_TRY(err, bt_job_folder_enrol(folder, submission, reply->jobs[0]->id, reply->network_address,
                                    err));
    return bt_slurm_submit_folder(folder, err);
}

static bt_status tell_outcome(bt_draft *draft, const Bt__Reply *reply, bt_status launched,
                              bt_error *failure)
{
    bt_slurm_id id = bt_slurm_id_read(reply->jobs[0]->folder);
    Bt__Standing standing = BT__STANDING__INIT;
    standing.slurm_id = id.text;
    if (launched != BT_OK) {
        standing.state = BT__STATE__FAILED;
        standing.exit_status = bt_exit_status(launched);
        standing.reason = failure->message;
    }
    Bt__Report report = BT__REPORT__INIT;
    report.job = reply->jobs[0]->id;
    report.token = draft->token.text;
    report.kind_case = BT__REPORT__KIND_STANDING;
    report.standing = &standing;
    bt_status told = bt_client_call_for_job(&BT_REQUEST(LAUNCHED, .launched = &report), &draft->job,
                                            launched == BT_OK ? failure : &(bt_error){0});
    return launched == BT_OK ? told : launched;
}

bt_status bt_guest_submit(bt_draft *draft, bt_error *err)
{
    bt_path folder = draft->job ? bt_path_format("%s", draft->job->folder)
                                : bt_path_format("%s/jobs/%lld-%d", draft->spec->output,
                                                 (long long)time(NULL), (int)getpid());
    Bt__Submission submission = draft->message;
    submission.folder = folder.text;
    Bt__Submission without_secrets = submission;
    without_secrets.n_environment = 0;
    without_secrets.spec = draft->spec_text;
    Bt__Reply *reply;
    BT_TRY(err, bt_client_call(&BT_REQUEST(SUBMIT, .submit = &without_secrets), &reply, err));
    bt_status status = reply->n_jobs == 1
                           ? tell_outcome(draft, reply, launch(&submission, reply, err), err)
                           : BT_FAIL(err, BT_FAILED, "the coordinator's answer lacks the job");
    bt_message_free(reply);
    return status;
}

bt_status bt_guest_stop(const Bt__Job *job, bt_error *err)
{
    if (!bt_job_is_active(job) || !bt_folder_exists(job->folder))
        return BT_OK;
    BT_TRY(err, bt_wish_write(job->folder, job->wanted_state, err));
    bt_slurm_id id = bt_slurm_id_read(job->folder);
    if (*id.text)
        bt_slurm_cancel_pending(id);
    return BT_OK;
}
