#include "coordinator/daemon/submissions.h"

#include <fcntl.h>
#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/log.h"
#include "coordinator/daemon/rebuild.h"
#include "coordinator/daemon/reserve.h"
#include "coordinator/launchers/launcher.h"

/* Syncing a whole file system waits for other writers too, so it pays only for many jobs. */
enum { SEPARATE_SYNCS_MAX = 32 };

static bt_status admit_spec(const bt_job_table *table, Bt__Job *job, const bt_spec *spec,
                            const Bt__Submission *submission, bt_error *err)
{
    const bt_launcher *launcher = bt_launcher_named(submission->launcher);
    if (*submission->folder ? launcher != &bt_slurm_launcher : !bt_job_is_own(job))
        return BT_FAIL(err, BT_BAD_INPUT,
                       "a coordinator launches jobs only for its own account, and follows others "
                       "only under Slurm; unset BT_COORDINATOR to use your own");
    bool is_chained = submission->after || submission->deferred || submission->n_command;
    if ((is_chained && *submission->folder) || (submission->deferred && !submission->after))
        return BT_FAIL(
            err, BT_BAD_INPUT,
            "only a job that the coordinator launches can wait for another, or run a tool");
    /* A job that waits may have the run folder of the job before it. It is checked when it starts.
     */
    BT_EACH(other, table->queue)
        if (other->record->owner_uid == job->owner_uid && !is_chained && !other->submission->after)
            BT_TRY(err, bt_job_check_apart(other->record, spec->output, err));
    bt_job_set_text(&job->name, spec->name);
    bt_job_set_text(&job->output, spec->output);
    bt_job_set_text(&job->launcher, launcher->name);
    char **outdated[] = {&job->reason, &job->incident, &job->slurm_id, &job->nodes, &job->gpus};
    for (size_t i = 0; i < BT_COUNT(outdated); i++)
        bt_job_set_text(outdated[i], "");
    job->state = BT__STATE__QUEUED;
    job->wanted_state = BT__STATE__RUNNING;
    job->exit_status = 0;
    job->ended_at = NAN;
    if (isnan(job->submitted_at))
        job->submitted_at = bt_clock_date();
    job->steps = submission->stop_at > 0 ? BT_MIN(submission->stop_at, spec->train.steps)
                                         : spec->train.steps; /* 0 for epochs, until it reports */
    BT_TRY(err, launcher->admit(job, spec, submission, err));
    if (submission->after) /* so that it holds up no job behind it in the local queue */
        job->cores = job->gpu_count = 0;
    return BT_OK;
}

static bt_status admit(const bt_job_table *table, Bt__Job *job, const Bt__Submission *submission,
                       bt_error *err)
{
    bt_spec *spec;
    BT_TRY(err, bt_spec_parse_stored(submission->spec, strlen(submission->spec), &spec, err));
    bt_status status = admit_spec(table, job, spec, submission, err);
    bt_spec_destroy(spec);
    return status;
}

/* An id whose folder exists is skipped, whatever that folder holds. */
static bt_status choose_id(const bt_job_table *table, Bt__Job *job, bt_error *err)
{
    int64_t id;
    BT_TRY(err, bt_job_store_last_id(table->store, &id, err));
    for (bt_path_kind kind = BT_PATH_FOLDER; kind != BT_PATH_MISSING;)
        BT_TRY(err, bt_path_probe(bt_backup_folder(table->home, ++id).text, &kind, err));
    job->id = id;
    return BT_OK;
}

static bt_status store_submission(bt_job_table *table, Bt__Job *job,
                                  const Bt__Submission *submission, bool is_durable, bt_error *err)
{
    if (!job->id)
        BT_TRY(err, choose_id(table, job, err));
    BT_TRY(err, bt_backup_submission(table->home, job->id, submission, err));
    if (*submission->folder || !*job->folder)
        bt_job_set_text(&job->folder, *submission->folder
                                          ? submission->folder
                                          : bt_backup_folder(table->home, job->id).text);
    if (submission->n_command) /* a tool job has no run folder */
        bt_job_set_text(&job->output, job->folder);
    const char *address = bt_launcher_named(job->launcher)->leaves_machine
                              ? table->lease->record->network_address
                              : table->home->address.text;
    if (!*submission->folder)
        BT_TRY(err,
               bt_job_folder_create(job->folder, submission, job->id, address, is_durable, err));
    BT_TRY(err, bt_job_store_save(table->store, job, err));
    return bt_job_store_save_submission(table->store, job->id, submission, err);
}

static bt_status sync_home(const bt_home *home, bt_error *err)
{
    int folder = open(home->folder.text, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    bt_status status = folder >= 0 && syncfs(folder) == 0
                           ? BT_OK
                           : BT_FAIL(err, BT_FAILED, "cannot sync %s: %m", home->folder.text);
    if (folder >= 0)
        close(folder);
    return status;
}

/* A large sweep takes long enough on shared storage for the lease to need renewing. */
static bt_status store_all(bt_job_table *table, Bt__Job **jobs, Bt__Submission **submissions,
                           size_t count, bt_error *err)
{
    bool syncs_each = count <= SEPARATE_SYNCS_MAX;
    for (size_t i = 0; i < count; i++) {
        BT_TRY(err, store_submission(table, jobs[i], submissions[i], syncs_each, err));
        BT_TRY(err, bt_lease_renew(table->home, table->lease, err));
    }
    return syncs_each ? BT_OK : sync_home(table->home, err);
}

static bt_status check_dependency(bt_job_table *table, const Bt__Submission *submission,
                                  bt_error *err)
{
    if (!submission->after)
        return BT_OK;
    bt_job_list found = {0};
    bt_status status = bt_job_table_find(table, submission->after, &found, err);
    const Bt__Job *before = status == BT_OK ? found.items[0] : NULL;
    if (before && (before->state == BT__STATE__FAILED || before->state == BT__STATE__CANCELLED))
        status = BT_FAIL(
            err, BT_BAD_INPUT,
            "job %" PRId64 " %s, so a job after it could not start; resume or replace it first",
            before->id, before->state == BT__STATE__FAILED ? "has failed" : "was cancelled");
    bt_job_list_clear(&found);
    return status;
}

/* Queues either one job, or several new ones in a single transaction. */
static bt_status queue(bt_job_table *table, Bt__Job **jobs, Bt__Submission **submissions,
                       size_t count, bt_error *err)
{
    bool are_new = !jobs[0]->id;
    for (size_t i = 0; i < count; i++) {
        BT_TRY(err, check_dependency(table, submissions[i], err));
        BT_TRY(err, admit(table, jobs[i], submissions[i], err));
        for (size_t j = 0; j < i; j++)
            if (strcmp(jobs[i]->output, jobs[j]->output) == 0)
                return BT_FAIL(err, BT_BAD_INPUT, "two jobs of the sweep have the run folder %s",
                               jobs[i]->output);
    }
    bt_reserve_fill(table->home);
    BT_TRY(err, bt_job_store_begin(table->store, err));
    bt_status status =
        bt_job_store_finish(table->store, store_all(table, jobs, submissions, count, err), err);
    for (size_t i = 0; i < count && status != BT_OK && are_new && jobs[i]->id; i++)
        bt_folder_remove(bt_backup_folder(table->home, jobs[i]->id).text, &(bt_error){0});
    BT_TRY(err, status);
    for (size_t i = 0; i < count; i++) {
        bt_lease_renew(table->home, table->lease, &(bt_error){0});
        bt_job_table_note_saved(table, jobs[i]);
        bt_log(BT_LOG_INFO, "job %" PRId64 ": queued", jobs[i]->id);
        BT_TRY(err, bt_job_table_enqueue(table, jobs[i], err));
    }
    return BT_OK;
}

bt_status bt_submit_release(bt_job_table *table, bt_active_job *job, const Bt__Submission *resolved,
                            bt_error *err)
{
    Bt__Submission ready = *job->submission;
    ready.after = 0;
    ready.deferred = NULL;
    if (resolved) {
        ready.spec = resolved->spec;
        ready.launcher = resolved->launcher;
        ready.gpus = resolved->gpus;
        ready.n_gpus = resolved->n_gpus;
    }
    bt_active_job released = {bt_message_copy(&job->record->base),
                              .submission = bt_message_copy(&ready.base)};
    bt_status status = released.record && released.submission
                           ? admit(table, released.record, &ready, err)
                           : BT_OUT_OF_MEMORY(err);
    if (status == BT_OK && (status = bt_job_store_begin(table->store, err)) == BT_OK)
        status = bt_job_store_finish(
            table->store, store_all(table, &released.record, &released.submission, 1, err), err);
    bt_active_job_release(status == BT_OK ? job : &released);
    BT_TRY(err, status);
    *job = released;
    bt_job_table_note_saved(table, job->record);
    return BT_OK;
}

static bt_status add_blank(int64_t uid, bt_job_list *jobs, bt_error *err)
{
    Bt__Job *job = bt_job_create();
    if (!job || !BT_PUSH(*jobs, job)) {
        bt_message_free(job);
        return BT_OUT_OF_MEMORY(err);
    }
    job->owner_uid = uid;
    bt_job_set_text(&job->owner, bt_account_name(uid).text);
    return BT_OK;
}

/* The record that a submission starts from: a blank one, or that of the job that it resumes. */
static bt_status find_subject(bt_job_table *table, int64_t uid, int64_t resumes, bt_job_list *jobs,
                              bt_error *err)
{
    if (!resumes)
        return add_blank(uid, jobs, err);
    BT_TRY(err, bt_job_table_find(table, resumes, jobs, err));
    const Bt__Job *job = jobs->items[0];
    BT_TRY(err, bt_job_check_owner(job, uid, err));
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

/* Resumes a job with its stored submission. The coordinator runs sbatch, even if the user did
 * before. */
static bt_status queue_as_before(bt_job_table *table, Bt__Job *job, const char *token,
                                 bt_error *err)
{
    if (job->state == BT__STATE__SUCCEEDED)
        return BT_FAIL(err, BT_BAD_INPUT,
                       "job %" PRId64
                       " has succeeded; to extend it, give `bt resume` more train.steps",
                       job->id);
    Bt__Submission *before;
    BT_TRY(err, bt_job_store_load_submission(table->store, job->id, &before, err));
    bt_job_set_text(&before->token, token);
    bt_job_set_text(&before->folder, "");
    bt_status status = queue(table, &job, &before, 1, err);
    bt_message_free(before);
    return status;
}

static bt_status find_repeated(const bt_job_table *table, const Bt__Submission *submission,
                               bt_job_list *jobs, bt_error *err)
{
    if (!*submission->token)
        return BT_FAIL(err, BT_BAD_INPUT, "a submission needs a token");
    return bt_job_store_find_by_token(table->store, submission->token, jobs, err);
}

bt_status bt_submit_job(bt_job_table *table, int64_t uid, Bt__Submission *submission,
                        bt_job_list *jobs, bt_error *err)
{
    BT_TRY(err, find_repeated(table, submission, jobs, err));
    if (jobs->count)
        return BT_OK;
    BT_TRY(err, find_subject(table, uid, submission->resumes, jobs, err));
    if (submission->resumes && !*submission->spec)
        return queue_as_before(table, jobs->items[0], submission->token, err);
    return queue(table, jobs->items, &submission, 1, err);
}

bt_status bt_submit_sweep(bt_job_table *table, int64_t uid, const Bt__Sweep *sweep,
                          bt_job_list *jobs, bt_error *err)
{
    size_t count = sweep->n_jobs;
    if (count < 1 || count > BT_SWEEP_JOBS_MAX)
        return BT_FAIL(err, BT_BAD_INPUT, "a sweep has from 1 to %d jobs", BT_SWEEP_JOBS_MAX);
    for (size_t i = 0; i < count; i++) {
        if (sweep->jobs[i]->resumes)
            return BT_FAIL(err, BT_BAD_INPUT, "a sweep has only new jobs");
        BT_TRY(err, find_repeated(table, sweep->jobs[i], jobs, err));
    }
    if (jobs->count)
        return jobs->count == count
                   ? BT_OK
                   : BT_FAIL(err, BT_BAD_INPUT, "some of the sweep's tokens have been used before");
    Bt__Submission *members = calloc(count, sizeof *members), *pointers[BT_SWEEP_JOBS_MAX];
    bt_status status = members ? BT_OK : BT_OUT_OF_MEMORY(err);
    for (size_t i = 0; i < count && status == BT_OK; i++) {
        const Bt__Submission *source = sweep->jobs[sweep->jobs[i]->n_environment ? i : 0];
        members[i] = *sweep->jobs[i];
        members[i].environment = source->environment;
        members[i].n_environment = source->n_environment;
        pointers[i] = &members[i];
        status = add_blank(uid, jobs, err);
    }
    if (status == BT_OK)
        status = queue(table, jobs->items, pointers, count, err);
    free(members);
    return status;
}
