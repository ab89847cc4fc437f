/* The commands that stop jobs, and the one that controls the daemon. */
#include <inttypes.h>
#include <string.h>
#include <unistd.h>

#include "base/clock.h"
#include "coordinator/cli/client.h"
#include "coordinator/cli/follow.h"
#include "coordinator/cli/remote_client.h"

enum { SHUT_DOWN_SECONDS = 3, SHUT_DOWN_POLL_MS = 10 };

static bt_status stop_and_wait(bt_invocation *call, bool for_good, Bt__Job **job, bt_error *err)
{
    Bt__Stop stop = BT__STOP__INIT;
    stop.for_good = for_good;
    BT_TRY(err, bt_parse_job_id(call->operand, &stop.id, err));
    BT_TRY(err, bt_client_call_for_job(&BT_REQUEST(STOP, .stop = &stop), job, err));
    bool is_remote;
    BT_TRY(err, bt_client_is_remote(&is_remote, err));
    if (is_remote)
        BT_TRY(err, bt_remote_client_stop(*job, err));
    BT_TRY(err, bt_follow(job, (bt_following){.shows_progress = true}, err));
    BT_TRY(err, bt_conclude(*job, false, call, err));
    /* For pause and cancel, a stopped job is success. */
    call->exit_status = (*job)->state == BT__STATE__FAILED ? BT_EXIT_FAILED : BT_EXIT_DONE;
    return BT_OK;
}

static bt_status stop_job(bt_invocation *call, bool for_good, bt_error *err)
{
    Bt__Job *job = NULL;
    bt_status status = stop_and_wait(call, for_good, &job, err);
    bt_message_free(job);
    return status;
}

bt_status bt_command_pause(bt_invocation *call, bt_error *err)
{
    return stop_job(call, false, err);
}

bt_status bt_command_cancel(bt_invocation *call, bt_error *err)
{
    return stop_job(call, true, err);
}

static bt_status shut_down(const bt_coordinator *coordinator, bt_error *err)
{
    Bt__Empty empty = BT__EMPTY__INIT;
    Bt__Reply *reply;
    BT_TRY(err, bt_client_call(&BT_REQUEST(SHUT_DOWN, .shut_down = &empty), &reply, err));
    bt_message_free(reply);
    /* The wait is bounded, since a client that follows a job starts a new coordinator at once. */
    double end = bt_clock_seconds() + SHUT_DOWN_SECONDS;
    while (coordinator->is_own && !coordinator->is_elsewhere &&
           !bt_coordinator_is_stopped(coordinator) && bt_clock_seconds() < end)
        usleep(SHUT_DOWN_POLL_MS * 1000);
    return BT_OK;
}

/* `reply` is NULL if the coordinator is stopped. */
static bt_status describe(const bt_coordinator *coordinator, const Bt__Reply *reply, bool as_json,
                          bt_error *err)
{
    if (as_json)
        return bt_print_json(json_pack("{sb so ss ss?}", "running", reply != NULL, "pid",
                                       reply ? json_integer(reply->pid) : json_null(), "address",
                                       coordinator->address.text, "network_address",
                                       reply ? reply->network_address : NULL),
                             err);
    if (reply)
        printf("pid      %" PRId64 "\naddress  %s\nnetwork  %s\n", reply->pid,
               bt_printable(coordinator->address.text).text,
               bt_printable(reply->network_address).text);
    else
        puts("the coordinator is stopped; any command that needs it starts it");
    return BT_OK;
}

bt_status bt_command_coordinator(bt_invocation *call, bt_error *err)
{
    bool start = !strcmp(call->operand, "start"), stop = !strcmp(call->operand, "stop");
    if (!start && !stop && strcmp(call->operand, "status") != 0)
        return BT_FAIL(err, BT_BAD_INPUT, "expected start, stop or status, not '%s'",
                       call->operand);
    bt_coordinator coordinator;
    BT_TRY(err, bt_coordinator_find(&coordinator, err));
    bool running = !bt_coordinator_is_stopped(&coordinator);
    Bt__Empty empty = BT__EMPTY__INIT;
    Bt__Reply *reply = NULL;
    if (stop && running)
        BT_TRY(err, shut_down(&coordinator, err));
    else if (start || running)
        BT_TRY(err, bt_client_call(&BT_REQUEST(DESCRIBE, .describe = &empty), &reply, err));
    call->exit_status = reply || stop ? BT_EXIT_DONE : BT_EXIT_FAILED;
    bt_status status = describe(&coordinator, reply, call->json, err);
    bt_message_free(reply);
    return status;
}
