/* What `bt-worker plan` says of a job that is about to be queued. */
#ifndef BT_CLI_PLAN_H
#define BT_CLI_PLAN_H

#include "coordinator/cli/draft.h"

/* Sets the draft's plan, and leaves it NULL, with a warning, if the planner does not know the GPU.
 */
bt_status bt_plan_make(bt_draft *draft, bt_error *err);

/* Refuses a job that cannot fit, and names a layout that would. */
bt_status bt_plan_check(const bt_draft *draft, bt_error *err);

/* As comments of YAML. */
bt_status bt_plan_print(const bt_draft *draft, bt_error *err);

#endif
