/* What the planner has said of a job that is about to be queued. */
#ifndef BT_CLI_PLAN_H
#define BT_CLI_PLAN_H

#include "coordinator/cli/submission.h"

/* Refuses a job that cannot fit, and names a layout that would. */
bt_status bt_plan_check(const bt_draft *draft, bt_error *err);

/* As comments of YAML. */
void bt_plan_print(const bt_draft *draft);

#endif
