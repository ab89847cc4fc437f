#include "coordinator/server.h"

#include <signal.h>
#include <sys/signalfd.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>
#include <zmq.h>

#include "base/clock.h"
#include "base/log.h"
#include "coordinator/requests.h"
#include "coordinator/scheduler.h"

enum {
    BUSY_TICK_MS = 100,
    IDLE_TICK_MS = 1000,
    LINGER_MS = 500,
    MESSAGES_PER_TURN = 256, /* so that a flood of them cannot starve the scheduler */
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

bt_status bt_server_open(bt_server *server, bt_error *err)
{
    *server = (bt_server){.lock = -1, .signals = -1};
    BT_TRY(err, bt_home_prepare(&server->home, err));
    BT_TRY(err, bt_lock_take(server->home.lock.text, &server->lock, err));
    if (server->lock < 0)
        return BT_OK;
    BT_TRY(err, open_signals(server, err));
    BT_TRY(err, bt_ledger_open(&server->ledger, &server->home, err));
    return bt_wire_listen(&server->wire, server->home.address.text, LINGER_MS, err);
}

void bt_server_close(bt_server *server)
{
    if (server->wire.socket)
        unlink(server->home.socket.text);
    bt_wire_close(&server->wire);
    bt_ledger_close(&server->ledger);
    if (server->signals >= 0)
        close(server->signals);
    if (server->lock >= 0)
        close(server->lock);
}

/* Returns whether the message may have given the scheduler something to do. */
static bool serve_message(bt_server *server)
{
    bt_peer peer;
    Bt__Request *request;
    bt_job_list jobs = {0};
    bt_error err = {0};
    bt_status status =
        bt_wire_receive(&server->wire, &peer, &bt__request__descriptor, &request, &err);
    if (status == BT_OK)
        status = bt_request_answer(&server->ledger, request, &jobs, &err);
    Bt__Request__KindCase kind = request ? request->kind_case : BT__REQUEST__KIND__NOT_SET;
    if (kind != BT__REQUEST__KIND_REPORT) {
        Bt__Reply reply = BT__REPLY__INIT;
        reply.status = status;
        reply.error = status == BT_OK ? reply.error : err.message;
        reply.jobs = jobs.items;
        reply.n_jobs = status == BT_OK ? jobs.count : 0;
        reply.pid = getpid();
        bt_wire_send(&server->wire, &peer, &reply.base);
    }
    bt_job_list_clear(&jobs);
    bt_message_free(request);
    server->stopping |= kind == BT__REQUEST__KIND_SHUT_DOWN;
    return kind == BT__REQUEST__KIND_SUBMIT || kind == BT__REQUEST__KIND_STOP;
}

/* Returns whether a supervisor has ended. */
static bool serve_signals(bt_server *server)
{
    for (struct signalfd_siginfo info; read(server->signals, &info, sizeof info) > 0;)
        server->stopping |= info.ssi_signo != SIGCHLD;
    bool reaped = false;
    while (waitpid(-1, NULL, WNOHANG) > 0)
        reaped = true;
    return reaped;
}

static bool still_holds_home(const bt_server *server)
{
    struct stat held, named;
    return fstat(server->lock, &held) == 0 && stat(server->home.lock.text, &named) == 0 &&
           held.st_dev == named.st_dev && held.st_ino == named.st_ino;
}

static bt_status tick(bt_server *server, bt_error *err)
{
    if (!still_holds_home(server))
        return BT_FAIL(err, BT_FAILED, "%s has been removed", server->home.lock.text);
    /* Cleaners of /tmp remove old sockets. */
    if (!bt_file_exists(server->home.socket.text)) {
        bt_wire_close(&server->wire);
        BT_TRY(err, bt_home_prepare(&server->home, err));
        BT_TRY(err, bt_wire_listen(&server->wire, server->home.address.text, LINGER_MS, err));
    }
    bt_scheduler_advance(&server->ledger);
    return BT_OK;
}

bt_status bt_server_run(bt_server *server, bt_error *err)
{
    bt_log(BT_LOG_INFO, "coordinator %d listens at %s", (int)getpid(), server->home.address.text);
    double next_tick = 0;
    for (bool due = true; !server->stopping;) {
        if (due || bt_clock_seconds() >= next_tick) {
            BT_TRY(err, tick(server, err));
            next_tick = bt_clock_seconds() +
                        1e-3 * (server->ledger.queue.count ? BUSY_TICK_MS : IDLE_TICK_MS);
        }
        zmq_pollitem_t sources[] = {{.socket = server->wire.socket, .events = ZMQ_POLLIN},
                                    {.fd = server->signals, .events = ZMQ_POLLIN}};
        double wait_ms = 1e3 * (next_tick - bt_clock_seconds());
        zmq_poll(sources, BT_COUNT(sources), 1 + (long)BT_MAX(wait_ms, 0));
        due = serve_signals(server);
        for (int i = 0; i < MESSAGES_PER_TURN && bt_wire_wait(&server->wire, 0); i++)
            due |= serve_message(server);
    }
    bt_log(BT_LOG_INFO, "coordinator %d stops; running jobs go on", (int)getpid());
    return BT_OK;
}
