#include "coordinator/cli/client.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/clock.h"
#include "coordinator/daemon/lease.h"
#include "coordinator/daemon/munge.h"
#include "coordinator/job/process.h"

/* The timeout outlasts the lease of a coordinator that has died on another machine. */
enum { TIMEOUT_SECONDS = BT_LEASE_SECONDS + 10, REPEAT_SECONDS = 3, LIVENESS_MS = 50 };
enum { SWEEP_JOBS_PER_SECOND_MIN = 10 }; /* the slowest rate at which a coordinator stores jobs */

static const char *named_address(void)
{
    const char *named = getenv("BT_COORDINATOR");
    return named && *named ? named : NULL;
}

static bt_status find_own(bt_coordinator *coordinator, bt_error *err)
{
    BT_TRY(err, bt_home_prepare(&coordinator->home, err));
    coordinator->address = coordinator->home.address;
    bt_lease lease = bt_lease_find(&coordinator->home);
    coordinator->is_elsewhere = bt_lease_is_held_elsewhere(&coordinator->home, &lease);
    if (coordinator->is_elsewhere) {
        coordinator->address = bt_path_format("%s", lease.record->network_address);
        snprintf(coordinator->secret.text, sizeof coordinator->secret.text, "%s",
                 lease.record->secret);
    }
    bt_message_free(lease.record);
    return BT_OK;
}

static bool is_usable(const char *address)
{
    static const char local[] = "ipc://";
    if (bt_address_key(address))
        return bt_key_decode(bt_address_key(address), (uint8_t[BT_KEY_BYTES]){0});
    return strncmp(address, local, strlen(local)) == 0 &&
           access(address + strlen(local), W_OK) == 0;
}

bt_status bt_coordinator_find(bt_coordinator *coordinator, bt_error *err)
{
    const char *named = named_address();
    *coordinator = (bt_coordinator){.is_own = !named};
    if (coordinator->is_own)
        return find_own(coordinator, err);
    if (!is_usable(named))
        return BT_FAIL(err, BT_BAD_INPUT,
                       "BT_COORDINATOR is '%s', where no coordinator listens that you can reach; "
                       "unset it, or give an address that `bt coordinator status` prints",
                       named);
    coordinator->address = bt_path_format("%s", named);
    return BT_OK;
}

bool bt_coordinator_is_stopped(const bt_coordinator *coordinator)
{
    return coordinator->is_own && !coordinator->is_elsewhere &&
           !bt_lock_is_held(coordinator->home.lock.text);
}

static bt_status start_coordinator(bt_error *err)
{
    bt_strings arguments = {0};
    bt_strings_add(&arguments, "%s", bt_installed_path("bin/bt-coordinator").text);
    bt_strings_add(&arguments, "--detach");
    pid_t pid;
    bt_status status = bt_process_start(&(bt_process){.arguments = &arguments}, &pid, err);
    bt_strings_clear(&arguments);
    BT_TRY(err, status);
    /* A coordinator that a signal killed is simply started again by the next try. */
    int exit_status = bt_process_wait(pid);
    if (exit_status == BT_EXIT_FAILED || exit_status == BT_EXIT_BAD_INPUT)
        return BT_FAIL(err, BT_FAILED, "the coordinator could not start");
    return BT_OK;
}

static double seconds_to_store(const Bt__Request *request)
{
    return request->kind_case == BT__REQUEST__KIND_SWEEP
               ? (double)request->sweep->n_jobs / SWEEP_JOBS_PER_SECOND_MIN
               : 0;
}

bool bt_client_can_send(const Bt__Request *request)
{
    /* The margin leaves room for a credential. */
    return bt__request__get_packed_size(request) <= BT_WIRE_REQUEST_BYTES_MAX - 2 * BT_PATH_MAX;
}

/* Leaves *reply NULL if none came. Each try has a new socket, so no old reply can arrive on it. */
static bt_status try_call(const bt_coordinator *coordinator, Bt__Request request, Bt__Reply **reply,
                          bt_error *err)
{
    bt_path credential = bt_path_format("%s", coordinator->secret.text);
    const char *server_key = bt_address_key(coordinator->address.text);
    if (server_key && !coordinator->is_own)
        BT_TRY(err, bt_munge_sign(server_key, &credential, err));
    request.credential = credential.text;
    bt_wire wire;
    bt_status status = bt_wire_connect(&wire, coordinator->address.text, 0, err);
    bool waiting = status == BT_OK && bt_wire_send(&wire, NULL, &request.base);
    for (double end = bt_clock_seconds() + REPEAT_SECONDS + seconds_to_store(&request);
         waiting && bt_clock_seconds() < end;) {
        waiting = !bt_coordinator_is_stopped(coordinator);
        if (bt_wire_wait(&wire, LIVENESS_MS)) {
            status = bt_wire_receive(&wire, NULL, &bt__reply__descriptor, reply, err);
            break;
        }
    }
    bt_wire_close(&wire);
    return status;
}

static bt_status call(const Bt__Request *request, bool retries, Bt__Reply **reply, bt_error *err)
{
    *reply = NULL;
    if (!bt_client_can_send(request))
        return BT_FAIL(err, BT_BAD_INPUT,
                       "the spec and the environment pass the limit of %d MiB; use fewer, larger "
                       "data files",
                       BT_WIRE_REQUEST_BYTES_MAX >> 20);
    double timeout = (retries ? TIMEOUT_SECONDS : REPEAT_SECONDS) + seconds_to_store(request);
    for (double end = bt_clock_seconds() + timeout; !*reply;) {
        bt_coordinator coordinator;
        BT_TRY(err, bt_coordinator_find(&coordinator, err));
        bool is_stopped = bt_coordinator_is_stopped(&coordinator);
        if (bt_clock_seconds() > end || (is_stopped && !retries))
            return BT_FAIL(err, BT_FAILED,
                           "the coordinator at %s does not answer; it may be "
                           "stopped, or behind a firewall",
                           coordinator.address.text);
        if (is_stopped)
            BT_TRY(err, start_coordinator(err));
        BT_TRY(err, try_call(&coordinator, *request, reply, err));
    }
    if ((*reply)->status == BT_OK)
        return BT_OK;
    /* This client has parsed the spec already, so only an older coordinator can find a key unknown.
     */
    bool is_older = strstr((*reply)->error, "the spec: unknown key") == (*reply)->error;
    bt_status status =
        BT_FAIL(err, (*reply)->status == BT_BAD_INPUT ? BT_BAD_INPUT : BT_FAILED, "%s",
                is_older ? "the coordinator is of an older release; restart it with "
                           "`bt coordinator stop`, which leaves its jobs running"
                         : (*reply)->error);
    bt_message_free(*reply);
    *reply = NULL;
    return status;
}

bt_status bt_client_call(const Bt__Request *request, Bt__Reply **reply, bt_error *err)
{
    return call(request, true, reply, err);
}

bt_status bt_client_try_call(const Bt__Request *request, Bt__Reply **reply, bt_error *err)
{
    return call(request, false, reply, err);
}

bt_status bt_client_is_remote(bool *is_remote, bt_error *err)
{
    *is_remote = false;
    if (!named_address())
        return BT_OK;
    Bt__Empty empty = BT__EMPTY__INIT;
    Bt__Reply *reply;
    BT_TRY(err, bt_client_call(&BT_REQUEST(DESCRIBE, .describe = &empty), &reply, err));
    *is_remote = reply->uid != geteuid();
    bt_message_free(reply);
    return BT_OK;
}

bt_status bt_client_check_revision(bt_error *err)
{
    Bt__Empty empty = BT__EMPTY__INIT;
    Bt__Reply *reply;
    BT_TRY(err, bt_client_call(&BT_REQUEST(DESCRIBE, .describe = &empty), &reply, err));
    const bool is_older = reply->revision < BT_WIRE_REVISION;
    bt_message_free(reply);
    if (is_older)
        return BT_FAIL(err, BT_FAILED,
                       "the coordinator is of an older release; restart it with `bt coordinator "
                       "stop`, which leaves its jobs running");
    return BT_OK;
}

bt_status bt_client_call_for_job(const Bt__Request *request, Bt__Job **job, bt_error *err)
{
    Bt__Reply *reply;
    BT_TRY(err, bt_client_call(request, &reply, err));
    Bt__Job *received = reply->n_jobs == 1 ? bt_message_copy(&reply->jobs[0]->base) : NULL;
    bt_message_free(reply);
    if (!received)
        return BT_FAIL(err, BT_FAILED, "the coordinator's answer lacks the job");
    bt_message_free(*job);
    *job = received;
    return BT_OK;
}

bt_status bt_client_fetch_job(int64_t id, Bt__Job **job, bt_error *err)
{
    Bt__JobQuery query = BT__JOB_QUERY__INIT;
    query.id = id;
    return bt_client_call_for_job(&BT_REQUEST(QUERY, .query = &query), job, err);
}

bt_status bt_parse_job_id(const char *word, int64_t *id, bt_error *err)
{
    char *end;
    *id = strtoll(word, &end, 10);
    if (*end || *id <= 0)
        return BT_FAIL(err, BT_BAD_INPUT, "'%s' is not a job's id; `bt jobs` lists them", word);
    return BT_OK;
}
