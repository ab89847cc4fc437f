/* A job that is queued or running, as the coordinator holds it in memory. All but the record and
 * the submission can be recovered from the job's folder and from Slurm. */
#ifndef BT_COORDINATOR_JOB_ACTIVE_JOB_H
#define BT_COORDINATOR_JOB_ACTIVE_JOB_H

#include "coordinator/job/job_folder.h"
#include "coordinator/job/latest_metrics.h"

/* A job's row in the last output of squeue. */
typedef struct {
    bt_slurm_id asked, id; /* the id in the running squeue's list; the id that this row describes */
    char state[32];        /* empty if Slurm has forgotten the job */
    char reason[96];
    int exit_status;
    bool is_new;
    bool is_due; /* the current round of polling has not covered it yet */
} bt_squeue_row;

typedef struct {
    Bt__Job *record;
    Bt__Submission *submission;
    bt_job_status *job_status; /* or NULL */
    bt_squeue_row squeue;
    bt_latest_metrics metrics;
    Bt__State forwarded_state;
    bool is_dependency_met; /* of a job that still waits for its spec to be resolved */
    int failed_starts;      /* by this coordinator, since the last attempt began */
    double check_at, start_at, read_run_at, readmit_at;
} bt_active_job;

typedef BT_ARRAY(bt_active_job) bt_queue;

void bt_active_job_release(bt_active_job *job);

/* Whether the coordinator's account owns the job. The coordinator opens no file that another
 * account has named, so it knows other jobs only from their reports and from Slurm. */
bool bt_job_is_own(const Bt__Job *job);

void bt_active_job_take_report(bt_active_job *job, const Bt__Report *report);

/* Reads the job's status file, and its run folder if reports have stopped. */
void bt_active_job_refresh(bt_active_job *job);

/* True once the job's supervisor has recorded a final status. */
bool bt_active_job_has_ended(const bt_active_job *job);

bt_status bt_active_job_forward_requested_state(bt_active_job *job, bt_error *err);

/* Starts a helper with the submitter's environment, after the variables in `environment`. */
bt_status bt_active_job_start_helper(const bt_active_job *job, const char *role,
                                     bt_strings *environment, bt_error *err);

#endif
