/* A job that is queued or running, as the coordinator holds it in memory. All but the record and
 * the submission can be learnt again, from the job's folder and from Slurm. */
#ifndef BT_COORDINATOR_JOB_ACTIVE_JOB_H
#define BT_COORDINATOR_JOB_ACTIVE_JOB_H

#include "coordinator/job/job_folder.h"
#include "coordinator/job/latest_metrics.h"

/* What squeue last said. */
typedef struct {
    bt_slurm_id asked, id; /* of the survey under way; of the job that the rest describes */
    char state[32];        /* empty if Slurm has forgotten the job */
    char reason[96];
    int exit_status;
    bool is_new;
    bool is_due; /* the round of questions under way has yet to ask about it */
} bt_sighting;

typedef struct {
    Bt__Job *record;
    Bt__Submission *submission;
    Bt__Standing *standing; /* or NULL */
    bt_sighting sighting;
    bt_latest_metrics metrics;
    Bt__State passed_wish;
    int futile_starts; /* by this coordinator, since the last attempt began */
    double look_at, start_at, read_run_at, readmit_at;
} bt_active_job;

typedef BT_ARRAY(bt_active_job) bt_queue;

void bt_active_job_release(bt_active_job *job);

/* The coordinator opens no file that another account has named, so it knows those jobs only from
 * their reports and from Slurm. */
bool bt_job_is_own(const Bt__Job *job);

void bt_active_job_take_report(bt_active_job *job, const Bt__Report *report);

/* Catches up with the job's folder. */
void bt_active_job_refresh(bt_active_job *job);

/* True once its supervisor has said how it ends. */
bool bt_active_job_has_ended(const bt_active_job *job);

bt_status bt_active_job_pass_on_wish(bt_active_job *job, bt_error *err);

/* Starts a helper with the submitter's environment, after the variables in `environment`. */
bt_status bt_active_job_start_helper(const bt_active_job *job, const char *role,
                                     bt_strings *environment, bt_error *err);

#endif
