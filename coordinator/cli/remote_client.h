/* Using the coordinator of another account. It launches nothing for a guest and opens none of the
 * guest's files, so the client does both, and the coordinator only keeps the record. */
#ifndef BT_COORDINATOR_CLI_REMOTE_CLIENT_H
#define BT_COORDINATOR_CLI_REMOTE_CLIENT_H

#include "coordinator/cli/submission.h"

/* Registers the job, and runs sbatch. */
bt_status bt_guest_submit(bt_draft *draft, bt_error *err);

/* Passes on the wish that the coordinator has accepted. */
bt_status bt_guest_stop(const Bt__Job *job, bt_error *err);

#endif
