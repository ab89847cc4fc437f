/* The planner's estimate for a job that is about to be queued. */
#ifndef BT_COORDINATOR_CLI_PLAN_H
#define BT_COORDINATOR_CLI_PLAN_H

#include "coordinator/cli/submission.h"

/* Refuses a job that cannot fit, and names a layout that would. */
bt_status bt_plan_check(const bt_submission *submission, bt_error *err);

/* Prints the plan as YAML comments. */
void bt_plan_print(const bt_submission *submission);

#endif
