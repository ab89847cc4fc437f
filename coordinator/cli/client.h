/* Asking the coordinator: the one that BT_COORDINATOR names, or else the account's own. */
#ifndef BT_CLI_CLIENT_H
#define BT_CLI_CLIENT_H

#include "coordinator/job/home.h"
#include "coordinator/job/job.h"

typedef struct {
    bt_path address;
    bool is_own;       /* this home's, which can be started */
    bool is_elsewhere; /* and another machine holds its lease, */
    bt_key secret;     /* which has this secret */
    bt_home home;
} bt_coordinator;

bt_status bt_coordinator_find(bt_coordinator *coordinator, bt_error *err);

/* Only the account's own can be known to be stopped. */
bool bt_coordinator_is_stopped(const bt_coordinator *coordinator);

/* Starts the account's own coordinator if need be, and repeats the request until it is answered.
 * A refusal becomes the error. On success the caller frees *reply. */
bt_status bt_client_call(const Bt__Request *request, Bt__Reply **reply, bt_error *err);

bool bt_client_can_send(const Bt__Request *request); /* by its size */

/* Like bt_client_call(), for a job, which starts no coordinator and waits only briefly for one. */
bt_status bt_client_offer(const Bt__Request *request, Bt__Reply **reply, bt_error *err);

/* Whether the coordinator is another account's. */
bt_status bt_client_is_guest(bool *is_guest, bt_error *err);

/* For requests that are answered with one job. Each replaces *job, which may start as NULL and
 * which the caller frees, even after a failure. */
bt_status bt_client_call_for_job(const Bt__Request *request, Bt__Job **job, bt_error *err);
bt_status bt_client_fetch_job(int64_t id, Bt__Job **job, bt_error *err);

bt_status bt_parse_job_id(const char *word, int64_t *id, bt_error *err);

#endif
