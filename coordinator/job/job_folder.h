/* A job's folder. Its supervisor and the coordinator communicate only through the files here, so
 * either may be killed, and its successor carries on. proto/attempt.h and daemon/rebuild.h list
 * more.
 *
 *   spec.yaml, log   the spec as submitted, with resources.env; the output of every attempt
 *   lock             held by the supervisor on this machine, or by the process that runs sbatch
 *   pause, cancel    the state that the owner has requested
 *   standing         the job's status, as the supervisor last wrote it
 *   deferred         the user's spec, while the job waits for another; `resolved` is made from it
 *   slurm-id          the one Slurm job that may train
 */
#ifndef BT_COORDINATOR_JOB_JOB_FOLDER_H
#define BT_COORDINATOR_JOB_JOB_FOLDER_H

#include "coordinator/job/job.h"
#include "coordinator/job/process.h"
#include "coordinator/job/slurm_id.h"
#include "proto/attempt.h"

bt_path bt_job_spec_path(const char *folder);
bt_path bt_job_log_path(const char *folder);

bt_path bt_job_deferred_path(const char *folder); /* a DeferredSpec */
bt_path
bt_job_resolved_path(const char *folder); /* a Submission, with only its spec, launcher and GPUs */

/* Whether the job runs a tool, such as `bt export`, instead of training. */
bool bt_job_folder_has_tool(const char *folder);

/* Prepares a new folder, or that of a stopped job, for the submission. */
bt_status bt_job_folder_prepare(const char *folder, const Bt__Submission *submission,
                                bt_error *err);

/* Writes the job info: the job's id, and the address of the coordinator that it reports to. */
bt_status bt_job_folder_register(const char *folder, const Bt__Submission *submission, int64_t id,
                                 const char *address, bt_error *err);

/* Prepares and registers. Unless `is_durable`, the caller syncs the file system, once for many
 * jobs. */
bt_status bt_job_folder_create(const char *folder, const Bt__Submission *submission, int64_t id,
                               const char *address, bool is_durable, bt_error *err);

/* RUNNING, unless the owner has requested PAUSED or CANCELLED. */
Bt__State bt_requested_state_read(const char *folder);
bt_status bt_requested_state_write(const char *folder, Bt__State wanted, bt_error *err);

/* NULL until a supervisor has started. The caller frees the status. */
bt_job_status *bt_job_status_read(const char *folder);
bt_status bt_job_status_write(const char *folder, const bt_job_status *job_status, bt_error *err);

/* The number of the job's latest attempt, given that of some earlier one. */
int64_t bt_latest_attempt(const char *folder, int64_t known);

/* The roles of a job's helper processes. */
#define BT_SUPERVISE_HERE "--supervise"
#define BT_SUPERVISE_IN_SLURM "--supervise-in-slurm"
#define BT_RESOLVE_SPEC "--resolve"
#define BT_SUBMIT_TO_SLURM "--sbatch"
#define BT_READMIT_NODES "--readmit"

/* Starts `bt-coordinator ROLE FOLDER`, which holds the folder's lock and writes to its log. */
bt_status bt_job_helper_start(const char *folder, const char *role, const bt_strings *environment,
                              bt_error *err);
bool bt_job_helper_is_alive(const char *folder);

#endif
