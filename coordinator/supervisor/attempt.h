/* A supervisor's state, and one attempt of its job: from starting the ranks to the verdict on them.
 */
#ifndef BT_COORDINATOR_SUPERVISOR_ATTEMPT_H
#define BT_COORDINATOR_SUPERVISOR_ATTEMPT_H

#include "coordinator/launchers/slurm/allocation.h"
#include "coordinator/supervisor/heartbeats.h"
#include "proto/reporter.h"

typedef struct {
    const char *folder;
    bt_spec *spec;
    bt_job_info *job_info;
    bt_job_status *job_status;
    bt_reporter *reporter;
    bt_allocation *allocation; /* NULL outside Slurm */
    int signal;                /* the last stop signal received, or 0 */
} bt_supervision;

bool bt_supervision_is_superseded(const bt_supervision *s);

/* Stores and reports the job's status. A full disk must not end the job, so failing is a warning.
 */
void bt_supervision_publish(const bt_supervision *s);

/* Logs and publishes something that went wrong without ending the job. */
void bt_supervision_note(bt_supervision *s, const char *incident);

/* Takes the next attempt's number, which fences off the attempt before it. */
bt_status bt_supervision_claim_attempt(const bt_supervision *s, bt_attempt *attempt, bt_error *err);

/* Runs the next attempt, and returns when its ranks are gone. */
bt_verdict bt_supervision_attempt(bt_supervision *s);

#endif
