/* Has the worker open the files of jobs that are about to be queued, and plan them. Jobs of a sweep
 * that differ only in keys such as the seed or the learning rate share one answer. */
#ifndef BT_CLI_PREFLIGHT_H
#define BT_CLI_PREFLIGHT_H

#include "coordinator/cli/submission.h"

/* Sets each draft's plan, and leaves it NULL, with a warning, if the planner does not know the GPU.
 */
bt_status bt_preflight(bt_draft *drafts, size_t count, bt_error *err);

#endif
