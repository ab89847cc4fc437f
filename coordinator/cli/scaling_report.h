/* The result of `bt scaling`: each job's measured throughput beside its plan's. */
#ifndef BT_COORDINATOR_CLI_SCALING_REPORT_H
#define BT_COORDINATOR_CLI_SCALING_REPORT_H

#include "coordinator/cli/submission.h"

/* A row for each job, from its run folder. The jobs are ordered by size, and have stopped or were
 * never sent. NULL without memory. */
json_t *bt_scaling_report(const bt_submission *submissions, size_t count, int64_t warm_up_steps);

void bt_scaling_report_print(const json_t *rows);

#endif
