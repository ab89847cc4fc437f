/* The links of a chain of jobs: training that waits for its inputs (--after), and tool jobs. Both
 * are queued under a placeholder spec, which has no real model or data. */
#ifndef BT_COORDINATOR_CLI_CHAIN_H
#define BT_COORDINATOR_CLI_CHAIN_H

#include "coordinator/cli/submission.h"

/* Checks what it can of a spec whose inputs need not exist yet, and takes a copy of it. */
bt_status bt_chain_defer(bt_submission *submission, const char *path, const bt_words *overrides,
                         bool allow_change, bt_error *err);

/* `words` are a command of bt and its arguments. They end with NULL, and are borrowed. The
 * overrides give the job's name and resources. */
bt_status bt_chain_tool(bt_submission *submission, char **words, const bt_words *overrides,
                        bt_error *err);

/* The helper that the coordinator starts once a deferred job's inputs exist. It makes bt-submit's
 * checks, and leaves either the resolved spec or a failed status in the job's folder. */
bt_status bt_chain_resolve(const char *folder, bt_error *err);

#endif
