#include "coordinator/requests.h"

#include <inttypes.h>
#include <string.h>
#include <unistd.h>

#include "coordinator/access.h"
#include "coordinator/launcher.h"

static bt_status check_owner(const Bt__Job *job, int64_t uid, bt_error *err)
{
    if (job->owner_uid != uid)
        return BT_FAIL(err, BT_BAD_INPUT, "job %" PRId64 " belongs to %s, who alone controls it",
                       job->id, job->owner);
    return BT_OK;
}

static bt_status admit(const bt_ledger *ledger, Bt__Job *job, const bt_spec *spec,
                       const Bt__Submission *submission, bt_error *err)
{
    const bt_launcher *launcher = bt_launcher_named(submission->launcher);
    if (*submission->folder ? launcher != &bt_slurm_launcher : !bt_job_is_own(job))
        return BT_FAIL(err, BT_BAD_INPUT,
                       "a coordinator launches jobs only for its own account, and follows others "
                       "only under Slurm; unset BT_COORDINATOR to use your own");
    BT_EACH(other, ledger->queue)
        if (other->record->owner_uid == job->owner_uid &&
            strcmp(other->record->output, spec->output) == 0)
            return BT_FAIL(err, BT_BAD_INPUT,
                           "job %" PRId64
                           " is %s with the run folder %s; wait for it, cancel it, or "
                           "choose another output",
                           other->record->id, bt_state_name(other->record->state), spec->output);
    bt_job_set_text(&job->name, spec->name);
    bt_job_set_text(&job->output, spec->output);
    bt_job_set_text(&job->launcher, launcher->name);
    char **outdated[] = {&job->reason, &job->incident, &job->slurm_id, &job->nodes, &job->gpus};
    for (size_t i = 0; i < BT_COUNT(outdated); i++)
        bt_job_set_text(outdated[i], "");
    job->state = BT__STATE__QUEUED;
    job->wanted_state = BT__STATE__RUNNING;
    job->exit_status = 0;
    job->steps = spec->train.steps;
    return launcher->admit(job, spec, submission, err);
}

static bt_status furnish_folder(const bt_ledger *ledger, Bt__Job *job,
                                const Bt__Submission *submission, bt_error *err)
{
    if (!*job->folder) {
        bt_job_set_text(
            &job->folder,
            bt_path_format("%s/jobs/%" PRId64, ledger->home->folder.text, job->id).text);
        /* It may be left from a job database that has since been deleted. */
        BT_TRY(err, bt_folder_remove(job->folder, err));
    }
    BT_TRY(err, bt_job_folder_prepare(job->folder, submission, err));
    bool is_remote = bt_launcher_named(job->launcher)->leaves_machine;
    return bt_job_folder_enrol(job->folder, submission, job->id,
                               is_remote ? ledger->network_address : ledger->home->address.text,
                               err);
}

static bt_status store_submission(bt_ledger *ledger, Bt__Job *job, const Bt__Submission *submission,
                                  bt_error *err)
{
    if (!job->id)
        BT_TRY(err, bt_store_save(ledger->store, job, err));
    if (*submission->folder)
        bt_job_set_text(&job->folder, submission->folder);
    else
        BT_TRY(err, furnish_folder(ledger, job, submission, err));
    BT_TRY(err, bt_store_save_submission(ledger->store, job->id, submission, err));
    return bt_ledger_move(ledger, job, BT__STATE__QUEUED, err);
}

static bt_status add_blank(int64_t uid, bt_job_list *jobs, bt_error *err)
{
    if (!BT_PUSH(*jobs, bt_job_create()) || !jobs->items[0])
        return BT_OUT_OF_MEMORY(err);
    jobs->items[0]->owner_uid = uid;
    bt_job_set_text(&jobs->items[0]->owner, bt_account_name(uid).text);
    return BT_OK;
}

/* The record that a submission starts from: a blank one, or that of the job that it resumes. */
static bt_status find_subject(bt_ledger *ledger, int64_t uid, int64_t resumes, bt_job_list *jobs,
                              bt_error *err)
{
    if (!resumes)
        return add_blank(uid, jobs, err);
    BT_TRY(err, bt_ledger_find(ledger, resumes, jobs, err));
    const Bt__Job *job = jobs->items[0];
    BT_TRY(err, check_owner(job, uid, err));
    if (bt_job_is_active(job))
        return BT_FAIL(err, BT_BAD_INPUT, "job %" PRId64 " is already %s", job->id,
                       bt_state_name(job->state));
    if (job->state == BT__STATE__CANCELLED)
        return BT_FAIL(err, BT_BAD_INPUT,
                       "job %" PRId64 " was cancelled; to go on as a new job, give `bt resume` its "
                       "run folder, %s",
                       job->id, job->output);
    return BT_OK;
}

static bt_status queue(bt_ledger *ledger, Bt__Job *job, const Bt__Submission *submission,
                       bt_error *err)
{
    bt_spec *spec;
    BT_TRY(err, bt_spec_parse_stored(submission->spec, strlen(submission->spec), &spec, err));
    bt_status status = admit(ledger, job, spec, submission, err);
    bt_spec_destroy(spec);
    BT_TRY(err, status);
    BT_TRY(err, bt_store_begin(ledger->store, err));
    status = store_submission(ledger, job, submission, err);
    BT_TRY(err, bt_store_finish(ledger->store, status, err));
    return bt_ledger_enqueue(ledger, job, err);
}

/* Whoever ran sbatch the last time, now the coordinator does. */
static bt_status queue_as_before(bt_ledger *ledger, Bt__Job *job, const char *token, bt_error *err)
{
    if (job->state == BT__STATE__SUCCEEDED)
        return BT_FAIL(err, BT_BAD_INPUT,
                       "job %" PRId64
                       " has succeeded; to extend it, give `bt resume` more train.steps",
                       job->id);
    Bt__Submission *before;
    BT_TRY(err, bt_store_load_submission(ledger->store, job->id, &before, err));
    bt_job_set_text(&before->token, token);
    bt_job_set_text(&before->folder, "");
    bt_status status = queue(ledger, job, before, err);
    bt_message_free(before);
    return status;
}

static bt_status submit(bt_ledger *ledger, int64_t uid, const Bt__Submission *submission,
                        bt_job_list *jobs, bt_error *err)
{
    if (!*submission->token)
        return BT_FAIL(err, BT_BAD_INPUT, "a submission needs a token");
    BT_TRY(err, bt_store_find_by_token(ledger->store, submission->token, jobs, err));
    if (jobs->count)
        return BT_OK;
    BT_TRY(err, find_subject(ledger, uid, submission->resumes, jobs, err));
    if (submission->resumes && !*submission->spec)
        return queue_as_before(ledger, jobs->items[0], submission->token, err);
    return queue(ledger, jobs->items[0], submission, err);
}

static bt_status want(bt_ledger *ledger, Bt__Job *job, Bt__State wanted, bt_error *err)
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
    bt_status status = bt_job_is_active(job) ? bt_store_save(ledger->store, job, err)
                                             : bt_ledger_move(ledger, job, wanted, err);
    if (status != BT_OK)
        job->wanted_state = before;
    return status;
}

static bt_status stop_job(bt_ledger *ledger, int64_t uid, const Bt__Stop *stop, bt_job_list *jobs,
                          bt_error *err)
{
    BT_TRY(err, bt_ledger_find(ledger, stop->id, jobs, err));
    BT_TRY(err, check_owner(jobs->items[0], uid, err));
    bt_active_job *active = bt_ledger_find_active(ledger, stop->id);
    BT_TRY(err, want(ledger, active ? active->record : jobs->items[0],
                     stop->for_good ? BT__STATE__CANCELLED : BT__STATE__PAUSED, err));
    if (active)
        active->look_at = 0;
    bt_job_list_clear(jobs);
    return bt_ledger_find(ledger, stop->id, jobs, err);
}

void bt_request_take_report(bt_ledger *ledger, const Bt__Report *report)
{
    bt_active_job *job = bt_ledger_find_active(ledger, report->job);
    if (job)
        bt_active_job_take_report(job, report);
}

/* The Slurm id is stored, since a job that is still pending cannot tell the next coordinator. */
static bt_status note_launch(bt_ledger *ledger, const Bt__Report *report, bt_job_list *jobs,
                             bt_error *err)
{
    bt_active_job *job = bt_ledger_find_active(ledger, report->job);
    if (job && !job->standing) {
        bt_active_job_take_report(job, report);
        BT_TRY(err, bt_store_save(ledger->store, job->record, err));
    }
    return bt_ledger_find(ledger, report->job, jobs, err);
}

bt_status bt_request_answer(bt_ledger *ledger, int64_t uid, const Bt__Request *request,
                            bt_job_list *jobs, bt_error *err)
{
    switch (request->kind_case) {
    case BT__REQUEST__KIND_SUBMIT:
        return submit(ledger, uid, request->submit, jobs, err);
    case BT__REQUEST__KIND_STOP:
        return stop_job(ledger, uid, request->stop, jobs, err);
    case BT__REQUEST__KIND_QUERY:
        if (request->query->id)
            return bt_ledger_find(ledger, request->query->id, jobs, err);
        return bt_ledger_list(ledger, request->query->limit ? request->query->limit : -1, jobs,
                              err);
    case BT__REQUEST__KIND_LAUNCHED:
        return note_launch(ledger, request->launched, jobs, err);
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
