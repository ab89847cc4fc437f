/* Sends checked submissions to the coordinator. Each then has the `job` that it became. */
#ifndef BT_COORDINATOR_CLI_SEND_H
#define BT_COORDINATOR_CLI_SEND_H

#include "coordinator/cli/submission.h"

bt_status bt_submission_send(bt_submission *submission, bt_error *err);

/* Queues all of the jobs, or leaves none active. */
bt_status bt_sweep_send(bt_submission *submissions, size_t count, bt_error *err);

#endif
