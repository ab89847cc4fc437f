/* The history of a run's attempts. Rank 0 writes a summary of each into the run folder. So does a
 * job's supervisor, which also sees the ranks fail to start, hang or die. */
#ifndef BT_COORDINATOR_JOB_ATTEMPTS_H
#define BT_COORDINATOR_JOB_ATTEMPTS_H

#include "coordinator/job/job.h"
#include "proto/attempt.h"

/* Writes the supervisor's summary. Nothing depends on it, so a failure is ignored. */
void bt_attempt_summary_write(bt_attempt attempt, const json_t *summary);

/* A list with an object for each attempt, merged from both summaries. `job_folder` may be empty. */
json_t *bt_attempts_to_json(const char *run, const char *job_folder);

/* The file RUN/logs/NAME-N.EXTENSION of the run's latest attempt. */
bt_path bt_latest_log_path(const char *run, const char *name, const char *extension);

#endif
