/* Asks Slurm about all active jobs, in the background. It asks often just after something
 * has changed, and ever more rarely while nothing does, to spare a busy controller. */
#ifndef BT_COORDINATOR_LAUNCHERS_SLURM_POLL_H
#define BT_COORDINATOR_LAUNCHERS_SLURM_POLL_H

#include "coordinator/job/active_job.h"

typedef struct {
    pid_t pid; /* of the squeue under way, or 0 */
    int output;
    double started_at, changed_at;
} bt_schema_infer;

void bt_survey_advance(bt_schema_infer *survey, bt_queue *queue);
void bt_survey_hasten(bt_schema_infer *survey);

/* Takes the end of any child. If it was squeue, each job that it was asked about gets a sighting.
 */
void bt_survey_child_ended(bt_schema_infer *survey, bt_queue *queue, pid_t pid, int wait_status);

#endif
