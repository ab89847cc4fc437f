/* A remote client is one that uses another account's coordinator. That coordinator launches nothing
 * for it and opens none of its files, so the client runs sbatch itself, and the coordinator only
 * keeps the job's record. */
#ifndef BT_COORDINATOR_CLI_REMOTE_CLIENT_H
#define BT_COORDINATOR_CLI_REMOTE_CLIENT_H

#include "coordinator/cli/submission.h"

/* Registers the job, and runs sbatch. */
bt_status bt_remote_client_submit(bt_submission *submission, bt_error *err);

/* Writes the requested state into the job's folder, and cancels the job in Slurm if it is pending.
 */
bt_status bt_remote_client_stop(const Bt__Job *job, bt_error *err);

#endif
