/* Preflight checks: bt-worker opens the input files of jobs that are about to be queued, and plans
 * them. Jobs of a sweep that differ only in keys such as the seed or the learning rate share one
 * result. */
#ifndef BT_COORDINATOR_CLI_PREFLIGHT_H
#define BT_COORDINATOR_CLI_PREFLIGHT_H

#include "coordinator/cli/submission.h"

/* Sets each submission's plan, and leaves it NULL, with a warning, if the planner does not know the
 * GPU.
 */
bt_status bt_preflight(bt_submission *submissions, size_t count, bt_error *err);

#endif
