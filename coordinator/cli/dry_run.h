/* --dry-run: the plan, the resources, the command and the batch script that a job would get. */
#ifndef BT_COORDINATOR_CLI_DRY_RUN_H
#define BT_COORDINATOR_CLI_DRY_RUN_H

#include "coordinator/cli/submission.h"

/* With `json` it appends to that list instead of printing. */
bt_status bt_dry_run(const bt_submission *submission, json_t *json, bt_error *err);

#endif
