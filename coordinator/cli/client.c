#include "coordinator/cli/client.h"

#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "coordinator/process.h"

enum { PATIENCE_SECONDS = 20, REPEAT_SECONDS = 3, LIVENESS_MS = 50 };

bt_status bt_coordinator_find(bt_coordinator *coordinator, bt_error *err)
{
    static const char scheme[] = "ipc://";
    const char *named = getenv("BT_COORDINATOR");
    coordinator->is_own = !named || !*named;
    if (coordinator->is_own) {
        BT_TRY(err, bt_home_prepare(&coordinator->home, err));
        coordinator->address = coordinator->home.address;
        return BT_OK;
    }
    /* A submission carries the environment, which must not cross a network in the clear. */
    if (strncmp(named, scheme, strlen(scheme)) != 0 || !bt_file_exists(named + strlen(scheme)))
        return BT_FAIL(
            err, BT_BAD_INPUT,
            "BT_COORDINATOR is '%s', where no coordinator of this account listens; unset "
            "it, or give the ipc:// address that `bt coordinator status` prints",
            named);
    coordinator->address = bt_path_format("%s", named);
    return BT_OK;
}

bool bt_coordinator_is_stopped(const bt_coordinator *coordinator)
{
    return coordinator->is_own && !bt_lock_is_held(coordinator->home.lock.text);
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
    /* One that a signal kills, like one that dies later, is simply started again. */
    if (bt_process_wait(pid) == BT_EXIT_FAILED)
        return BT_FAIL(err, BT_FAILED, "the coordinator could not start");
    return BT_OK;
}

/* Leaves *reply NULL if none came. Each try has a new socket, so no old reply can arrive on it. */
static bt_status try_call(const bt_coordinator *coordinator, const Bt__Request *request,
                          Bt__Reply **reply, bt_error *err)
{
    bt_wire wire;
    bt_status status = bt_wire_connect(&wire, coordinator->address.text, 0, err);
    bool waiting = status == BT_OK && bt_wire_send(&wire, NULL, &request->base);
    for (double end = bt_clock_seconds() + REPEAT_SECONDS; waiting && bt_clock_seconds() < end;) {
        waiting = !bt_coordinator_is_stopped(coordinator);
        if (bt_wire_wait(&wire, LIVENESS_MS)) {
            status = bt_wire_receive(&wire, NULL, &bt__reply__descriptor, reply, err);
            break;
        }
    }
    bt_wire_close(&wire);
    return status;
}

bt_status bt_client_call(const Bt__Request *request, Bt__Reply **reply, bt_error *err)
{
    *reply = NULL;
    if (BT_WIRE_HEADER_BYTES + bt__request__get_packed_size(request) > BT_WIRE_REQUEST_BYTES_MAX)
        return BT_FAIL(err, BT_BAD_INPUT,
                       "the spec and the environment pass the limit of %d MiB; use fewer, larger "
                       "data files",
                       BT_WIRE_REQUEST_BYTES_MAX >> 20);
    bt_coordinator coordinator;
    BT_TRY(err, bt_coordinator_find(&coordinator, err));
    for (double end = bt_clock_seconds() + PATIENCE_SECONDS; !*reply;) {
        if (bt_clock_seconds() > end)
            return BT_FAIL(err, BT_FAILED,
                           "the coordinator at %s has not answered in %d s; it may be stopped, or "
                           "run on another machine that shares BT_HOME",
                           coordinator.address.text, PATIENCE_SECONDS);
        if (bt_coordinator_is_stopped(&coordinator))
            BT_TRY(err, start_coordinator(err));
        BT_TRY(err, try_call(&coordinator, request, reply, err));
    }
    if ((*reply)->status == BT_OK)
        return BT_OK;
    bt_status status = BT_FAIL(err, (*reply)->status == BT_BAD_INPUT ? BT_BAD_INPUT : BT_FAILED,
                               "%s", (*reply)->error);
    bt_message_free(*reply);
    *reply = NULL;
    return status;
}

bt_status bt_client_call_for_job(const Bt__Request *request, Bt__Job **job, bt_error *err)
{
    Bt__Reply *reply;
    BT_TRY(err, bt_client_call(request, &reply, err));
    Bt__Job *received = reply->n_jobs == 1 ? bt_job_copy(reply->jobs[0]) : NULL;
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
