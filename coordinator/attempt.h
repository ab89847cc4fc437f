/* One attempt of a job on this machine. A supervisor process runs the ranks and outlives any
 * coordinator. The two speak only through files in the attempt's folder, so a new coordinator
 * carries on where a killed one stopped:
 *
 *   lock         taken before the supervisor starts, and held until it and the ranks are gone
 *   started      the supervisor is about to start the ranks
 *   stop, kill   the coordinator's orders
 *   exit         the exit status
 */
#ifndef BT_COORDINATOR_ATTEMPT_H
#define BT_COORDINATOR_ATTEMPT_H

#include "coordinator/launcher.h"

/* These serve as the local launcher's. `environment` is the whole of the ranks'. */
bt_status bt_attempt_start(const Bt__Job *job, const Bt__Submission *submission,
                           const bt_strings *environment, bt_error *err);
bt_status bt_attempt_order(const Bt__Job *job, bt_order order, bt_error *err);
bt_outcome bt_attempt_outcome(const Bt__Job *job);

/* The supervisor's main function. Its arguments are the attempt's folder and the ranks' command. */
#define BT_SUPERVISE_FLAG "--supervise"
int bt_attempt_supervise(char *const *arguments);

#endif
