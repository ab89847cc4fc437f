#include "coordinator/daemon/server.h"

#include <signal.h>
#include <stdlib.h>
#include <sys/signalfd.h>
#include <sys/wait.h>
#include <unistd.h>
#include <zmq.h>

#include "base/clock.h"
#include "base/log.h"
#include "coordinator/daemon/access.h"
#include "coordinator/daemon/requests.h"
#include "coordinator/daemon/scheduler.h"
#include "coordinator/web/page.h"

enum {
    BUSY_TICK_MS = 100,
    IDLE_TICK_MS = 1000,
    MESSAGES_PER_TURN = 256, /* so that a flood of messages cannot starve the scheduler */

};

static bt_status open_signals(bt_server *server, bt_error *err)
{
    sigset_t signals;
    sigemptyset(&signals);
    sigaddset(&signals, SIGTERM);
    sigaddset(&signals, SIGINT);
    sigaddset(&signals, SIGCHLD);
    sigprocmask(SIG_BLOCK, &signals, NULL);
    server->signals = signalfd(-1, &signals, SFD_NONBLOCK | SFD_CLOEXEC);
    return server->signals >= 0 ? BT_OK : BT_FAIL(err, BT_FAILED, "cannot watch signals: %m");
}

static bt_status take_home(bt_server *server, bt_error *err)
{
    BT_TRY(err, bt_lock_take(server->home.lock.text, &server->lock, err));
    server->lease = bt_lease_find(&server->home);
    if (server->lock < 0 || bt_lease_is_held_elsewhere(&server->home, &server->lease))
        return BT_OK;
    BT_TRY(err, bt_lease_prepare(&server->home, &server->lease, err));
    BT_TRY(err,
           bt_endpoints_bind(&server->endpoints, &server->settings, server->lease.record, err));
    BT_TRY(err, bt_key_generate(&server->page_token, err));
    return bt_lease_take(&server->home, &server->lease, &server->holds_home, err);
}

static bt_status serve_endpoints(bt_server *server, bt_error *err)
{
    return bt_endpoints_serve(&server->endpoints, &server->settings, &server->home,
                              server->lease.record, err);
}

bt_status bt_server_open(bt_server *server, bt_error *err)
{
    *server = (bt_server){.lock = -1,
                          .signals = -1,
                          .endpoints = BT_NO_ENDPOINTS,
                          .mutex = PTHREAD_MUTEX_INITIALIZER};
    BT_TRY(err, bt_coordinator_settings_read(&server->settings, err));
    BT_TRY(err, bt_home_prepare(&server->home, err));
    /* BT_HOME may be relative to the working folder, which a daemon leaves. setenv is safe only
     * before the endpoints' threads start. */
    setenv("BT_HOME", server->home.folder.text, 1);
    BT_TRY(err, open_signals(server, err));
    BT_TRY(err, take_home(server, err));
    if (!server->holds_home)
        return BT_OK;
    BT_TRY(err, bt_job_table_open(&server->table, &server->home, &server->lease, err));
    return serve_endpoints(server, err);
}

void bt_server_close(bt_server *server)
{
    bt_endpoints_close(&server->endpoints);
    bt_job_table_close(&server->table);
    if (server->holds_home)
        bt_lease_release(&server->home, &server->lease);
    bt_message_free(server->lease.record);
    bt_strings_clear(&server->settings.allow);

    if (server->signals >= 0)
        close(server->signals);
    if (server->lock >= 0)
        close(server->lock);
}

static bt_status answer(bt_server *server, int64_t uid, const Bt__Request *request,
                        bt_job_list *jobs, bt_error *err)
{
    BT_TRY(err, bt_lease_renew(&server->home, &server->lease, err));
    /* If the store cannot be replaced, jobs can still be stopped. */
    bt_job_table_maintain(&server->table, &(bt_error){0});
    if (bt_request_answer(&server->table, uid, request, jobs, err) != BT_OK) {
        if (!bt_job_store_is_lost(server->table.store))
            return err->status;
        bt_job_list_clear(jobs);
        BT_TRY(err, bt_job_table_maintain(&server->table, err));
        BT_TRY(err, bt_request_answer(&server->table, uid, request, jobs, err));
    }
    server->stopping |= request->kind_case == BT__REQUEST__KIND_SHUT_DOWN;
    return BT_OK;
}

/* The dashboard's thread calls this and copy_metrics(), while the event loop is waiting. */
static bt_status answer_page(void *context, const Bt__Request *request, bt_job_list *jobs,
                             bt_error *err)
{
    bt_server *server = context;
    pthread_mutex_lock(&server->mutex);
    bt_status status = answer(server, geteuid(), request, jobs, err);
    pthread_mutex_unlock(&server->mutex);
    return status;
}

static bt_latest_metrics copy_metrics(void *context, int64_t id)
{
    bt_server *server = context;
    pthread_mutex_lock(&server->mutex);
    const bt_active_job *job = bt_job_table_find_active(&server->table, id);
    bt_latest_metrics copy = job ? job->metrics : (bt_latest_metrics){0};
    copy.values = json_deep_copy(copy.values);
    pthread_mutex_unlock(&server->mutex);
    return copy;
}

static Bt__Page describe_page(const bt_server *server, int64_t uid)
{
    const Bt__Lease *lease = server->lease.record;
    Bt__Page page = BT__PAGE__INIT;
    page.machine = (char *)server->settings.machine.text;
    page.host = (char *)server->settings.page_host.text;
    page.port = lease->page_port;
    page.token = uid == geteuid() ? (char *)server->page_token.text : lease->metrics_token;
    page.metrics_token = lease->metrics_token;
    return page;
}

/* `request` is NULL, and `err` says why, if it could not be read. */
static void reply_to(bt_server *server, bt_wire *wire, const bt_peer *peer,
                     const Bt__Request *request, bt_error *err)
{
    bt_job_list jobs = {0};
    Bt__Reply reply = BT__REPLY__INIT;
    int64_t uid = -1;
    bool may_ask = request && bt_access_check(&server->settings, server->lease.record, peer,
                                              request->credential, &uid, err) == BT_OK;
    reply.status = may_ask ? answer(server, uid, request, &jobs, err) : err->status;
    Bt__Page page = describe_page(server, uid);
    if (may_ask && reply.status == BT_OK) {
        reply.page = request->kind_case == BT__REQUEST__KIND_DESCRIBE ? &page : NULL;
        reply.jobs = jobs.items;
        reply.n_jobs = jobs.count;
        reply.revision = BT_WIRE_REVISION;
        reply.pid = getpid();
        reply.uid = geteuid();
        reply.network_address = server->lease.record->network_address;
    } else {
        reply.error = err->message;
    }
    bt_wire_send(wire, peer, &reply.base);
    bt_job_list_clear(&jobs);
}

/* Returns whether the message may have given the scheduler something to do. */
static bool serve_message(bt_server *server, bt_wire *wire)
{
    bt_peer peer;
    Bt__Request *request;
    bt_error err = {0};
    bt_wire_receive(wire, &peer, &bt__request__descriptor, &request, &err);
    Bt__Request__KindCase kind = request ? request->kind_case : BT__REQUEST__KIND__NOT_SET;
    if (kind == BT__REQUEST__KIND_REPORT)
        bt_request_take_report(&server->table, request->report);
    else
        reply_to(server, wire, &peer, request, &err);
    bt_message_free(request);
    return kind == BT__REQUEST__KIND_SUBMIT || kind == BT__REQUEST__KIND_SWEEP ||
           kind == BT__REQUEST__KIND_STOP;
}

/* Returns whether a child has ended. */
static bool serve_signals(bt_server *server)
{
    for (struct signalfd_siginfo info; read(server->signals, &info, sizeof info) > 0;)
        server->stopping |= info.ssi_signo != SIGCHLD;
    bool reaped = false;
    for (int child, status; (child = waitpid(-1, &status, WNOHANG)) > 0; reaped = true)
        bt_slurm_poll_child_ended(&server->table.poll, &server->table.queue, child, status);
    return reaped;
}

static bt_status tick(bt_server *server, bt_error *err)
{
    if (bt_lease_renew(&server->home, &server->lease, err) != BT_OK)
        return server->lease.is_lost ? err->status : BT_OK;
    BT_TRY(err, serve_endpoints(server, err));
    bt_job_table_maintain(&server->table, &(bt_error){0});
    bt_scheduler_advance(&server->table);
    return BT_OK;
}

static bt_status loop(bt_server *server, bt_error *err)
{
    double next_tick = 0;
    for (bool due = true; !server->stopping;) {
        if (due || bt_clock_seconds() >= next_tick) {
            BT_TRY(err, tick(server, err));
            next_tick = bt_clock_seconds() +
                        1e-3 * (server->table.queue.count ? BUSY_TICK_MS : IDLE_TICK_MS);
        }
        zmq_pollitem_t sources[] = {
            {.socket = server->endpoints.local.socket, .events = ZMQ_POLLIN},
            {.socket = server->endpoints.network.socket, .events = ZMQ_POLLIN},
            {.fd = server->signals, .events = ZMQ_POLLIN}};
        double wait_ms = 1e3 * (next_tick - bt_clock_seconds());
        pthread_mutex_unlock(&server->mutex);
        zmq_poll(sources, BT_COUNT(sources), 1 + (long)BT_MAX(wait_ms, 0));
        pthread_mutex_lock(&server->mutex);
        due = serve_signals(server);
        bt_wire *wires[] = {&server->endpoints.local, &server->endpoints.network};
        for (size_t w = 0; w < BT_COUNT(wires); w++)
            for (int i = 0; i < MESSAGES_PER_TURN && bt_wire_wait(wires[w], 0); i++)
                due |= serve_message(server, wires[w]);
    }
    bt_log(BT_LOG_INFO, "coordinator %d stops; running jobs go on", (int)getpid());
    return BT_OK;
}

bt_status bt_server_run(bt_server *server, bt_error *err)
{
    bt_log(BT_LOG_INFO, "coordinator %d listens at %s", (int)getpid(), server->home.address.text);
    bt_page *page;
    const bt_web_backend backend = {&server->home,
                                    server->page_token.text,
                                    server->lease.record->metrics_token,
                                    answer_page,
                                    copy_metrics,
                                    server};
    BT_TRY(err, bt_page_start(backend, &server->endpoints.page, server->endpoints.page_connections,
                              &page, err));
    pthread_mutex_lock(&server->mutex);
    bt_status status = loop(server, err);
    pthread_mutex_unlock(&server->mutex);
    bt_page_stop(page);
    return status;
}
