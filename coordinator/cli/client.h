/* The coordinator's client. It talks to the one that BT_COORDINATOR names, or else to the account's
 * own. */
#ifndef BT_COORDINATOR_CLI_CLIENT_H
#define BT_COORDINATOR_CLI_CLIENT_H

#include "coordinator/job/home.h"
#include "coordinator/job/job.h"

typedef struct {
    bt_path address;
    bool is_own;       /* it serves this BT_HOME, so the client can start it */
    bool is_elsewhere; /* another login node holds its lease */
    bt_key secret;     /* of that lease */
    bt_home home;
} bt_coordinator;

bt_status bt_coordinator_find(bt_coordinator *coordinator, bt_error *err);

/* Only the account's own coordinator can be known to be stopped. */
bool bt_coordinator_is_stopped(const bt_coordinator *coordinator);

/* Starts the account's own coordinator if need be, and repeats the request until it is answered.
 * A refusal becomes the error. On success the caller frees *reply. */
bt_status bt_client_call(const Bt__Request *request, Bt__Reply **reply, bt_error *err);

bool bt_client_can_send(const Bt__Request *request); /* false if it is too large */

/* Like bt_client_call(), but starts no coordinator and times out quickly. Running jobs use it. */
bt_status bt_client_try_call(const Bt__Request *request, Bt__Reply **reply, bt_error *err);

/* Whether this is a remote client: the coordinator runs under another account. */
bt_status bt_client_is_remote(bool *is_remote, bt_error *err);

/* Refuses a coordinator of an older release, which would ignore a request's newer fields. */
bt_status bt_client_check_revision(bt_error *err);

/* For requests that are answered with one job. Each replaces *job, which may start as NULL and
 * which the caller frees, even after a failure. */
bt_status bt_client_call_for_job(const Bt__Request *request, Bt__Job **job, bt_error *err);
bt_status bt_client_fetch_job(int64_t id, Bt__Job **job, bt_error *err);

bt_status bt_parse_job_id(const char *word, int64_t *id, bt_error *err);

#endif
