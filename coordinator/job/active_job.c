#include "coordinator/job/active_job.h"

#include <string.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/nfs.h"
#include "coordinator/job/progress.h"

enum { QUIET_SECONDS = 10 }; /* without a report, after which the run folder is read instead */

void bt_active_job_release(bt_active_job *job)
{
    bt_message_free(job->record);
    bt_message_free(job->submission);
    json_decref(job->metrics.values);
    bt_message_free(job->job_status);
}

bool bt_job_is_own(const Bt__Job *job)
{
    return job->owner_uid == geteuid();
}

static void adopt_status(bt_active_job *job, bt_job_status *job_status)
{
    if (!job_status)
        return;
    Bt__Job *record = job->record;
    bt_message_free(job->job_status);
    job->job_status = job_status;
    if (job_status->attempts > record->attempts) {
        record->attempts = job_status->attempts;
        job->failed_starts = 0;
    }
    if (job_status->ranks)
        record->ranks = job_status->ranks;
    bt_job_set_text(&record->incident, bt_printable(job_status->incident).text);
    if (!bt_job_is_own(record) && !bt_slurm_is_same_job(record->slurm_id, job_status->slurm_id))
        bt_job_set_text(&record->slurm_id, bt_slurm_id_of(job_status->slurm_id).text);
}

/* Reports from an earlier attempt are ignored. */
void bt_active_job_take_report(bt_active_job *job, const Bt__Report *report)
{
    Bt__Job *record = job->record;
    if (!bt_secret_matches(job->submission->token, report->token) ||
        (report->attempt && report->attempt < record->attempts))
        return;
    if (report->kind_case != BT__REPORT__KIND_STANDING) {
        bt_progress_apply(record, report);
        if (report->kind_case == BT__REPORT__KIND_STEP && report->step)
            bt_latest_metrics_update(&job->metrics, report->step);
        record->reported_at = bt_clock_date();
        job->read_run_at = bt_clock_seconds() + QUIET_SECONDS;
        return;
    }
    job->check_at = 0;
    if (!bt_job_is_own(record) && report->standing)
        adopt_status(job, bt_message_copy(&report->standing->base));
}

void bt_active_job_refresh(bt_active_job *job)
{
    Bt__Job *record = job->record;
    if (!bt_job_is_own(record))
        return;
    bt_nfs_revalidate(record->folder);
    bt_job_set_text(&record->slurm_id, bt_slurm_id_read(record->folder).text);
    adopt_status(job, bt_job_status_read(record->folder));
    if (job->job_status && job->job_status->state == BT__STATE__RUNNING &&
        bt_clock_seconds() >= job->read_run_at) {
        bt_progress_read_run(record);
        bt_latest_metrics_read(&job->metrics, record->output);
        job->read_run_at = bt_clock_seconds() + QUIET_SECONDS;
    }
}

bool bt_active_job_has_ended(const bt_active_job *job)
{
    return job->job_status && !bt_state_is_active(job->job_status->state);
}

/* The requested state is in the database, so a new coordinator forwards what the last one did not.
 */
bt_status bt_active_job_forward_requested_state(bt_active_job *job, bt_error *err)
{
    Bt__State wanted = job->record->wanted_state;
    if (wanted != BT__STATE__RUNNING && wanted != job->forwarded_state &&
        bt_job_is_own(job->record))
        BT_TRY(err, bt_requested_state_write(job->record->folder, wanted, err));
    job->forwarded_state = wanted;
    return BT_OK;
}

static bool sets_variable(const bt_strings *environment, size_t count, const char *assignment)
{
    size_t name_length = strcspn(assignment, "=");
    for (size_t i = 0; i < count; i++)
        if (strncmp(environment->list.items[i], assignment, name_length + 1) == 0)
            return true;
    return false;
}

bt_status bt_active_job_start_helper(const bt_active_job *job, const char *role,
                                     bt_strings *environment, bt_error *err)
{
    size_t ours = environment->list.count;
    for (size_t i = 0; i < job->submission->n_environment; i++)
        if (!sets_variable(environment, ours, job->submission->environment[i]))
            bt_strings_add(environment, "%s", job->submission->environment[i]);
    bt_status status = bt_job_helper_start(job->record->folder, role, environment, err);
    bt_strings_clear(environment);
    return status;
}
