#include "coordinator/ranks.h"

#include <inttypes.h>
#include <signal.h>
#include <string.h>
#include <sys/wait.h>

#include "base/clock.h"
#include "base/log.h"

enum { ASK_EVERY_MS = 100, REPEAT_ORDER_SECONDS = 2, SIGNAL_STATUS = 128 };

static const char MPIRUN[] = "mpirun";

void bt_ranks_command(bt_strings *command, int64_t ranks, const char *spec_path)
{
    /* The worker shares out the cores itself, and has said what went wrong before it exits. */
    static const char *const mpirun[] = {
        MPIRUN,
        "--quiet",
        "--allow-run-as-root",
        "--oversubscribe",
        "--bind-to",
        "none",
        "--mca",
        "odls_base_sigkill_timeout",
        "0",
        "-n",
    };
    if (ranks > 1) {
        for (size_t i = 0; i < BT_COUNT(mpirun); i++)
            bt_strings_add(command, "%s", mpirun[i]);
        bt_strings_add(command, "%" PRId64, ranks);
    }
    bt_strings_add(command, "%s", bt_installed_path("bin/bt-worker").text);
    bt_strings_add(command, "train");
    bt_strings_add(command, "%s", spec_path);
}

typedef struct {
    pid_t pid;
    bool is_mpirun, interrupted;
    bt_order order;
    double repeat_at;
} running_ranks;

/* mpirun passes USR1 on, and answers TERM by killing its ranks. It loses a signal that comes
 * before they exist, so the order is repeated. */
static void give_order(running_ranks *ranks, bt_order order)
{
    if (order > ranks->order) {
        ranks->order = order;
        ranks->repeat_at = 0;
    }
    if (ranks->order == BT_ORDER_RUN || bt_clock_seconds() < ranks->repeat_at)
        return;
    ranks->repeat_at = bt_clock_seconds() + REPEAT_ORDER_SECONDS;
    kill(ranks->pid, ranks->order == BT_ORDER_STOP ? SIGUSR1
                     : ranks->is_mpirun            ? SIGTERM
                                                   : SIGKILL);
}

static bt_order await_signal(running_ranks *ranks, const sigset_t *signals)
{
    int received =
        sigtimedwait(signals, NULL, &(struct timespec){.tv_nsec = ASK_EVERY_MS * 1000000L});
    if (received < 0 || received == SIGCHLD)
        return BT_ORDER_RUN;
    if (received != SIGINT)
        return BT_ORDER_STOP;
    if (ranks->interrupted)
        return BT_ORDER_KILL;
    ranks->interrupted = true;
    bt_log(BT_LOG_INFO, "stopping after a checkpoint; press Ctrl-C again to stop without one");
    return BT_ORDER_STOP;
}

static bool has_ended(pid_t pid)
{
    siginfo_t info = {0};
    return waitid(P_PID, (id_t)pid, &info, WEXITED | WNOHANG | WNOWAIT) != 0 || info.si_pid != 0;
}

static bt_status interpret(const running_ranks *ranks, int status, int *exit_status, bt_error *err)
{
    /* A rank that USR1 kills was still starting, and had nothing to save. */
    *exit_status = status == SIGNAL_STATUS + SIGUSR1 ? BT_EXIT_STOPPED : status;
    if (*exit_status == BT_EXIT_DONE || *exit_status == BT_EXIT_STOPPED)
        return BT_OK;
    if (ranks->order == BT_ORDER_KILL)
        return BT_FAIL(err, BT_FAILED, "the ranks were stopped without a checkpoint");
    if (status == BT_EXIT_FAILED || status == BT_EXIT_BAD_INPUT)
        return BT_OK;
    int signal_number = status - SIGNAL_STATUS;
    if (signal_number <= 0 || signal_number >= NSIG)
        return BT_FAIL(err, BT_FAILED, "the ranks ended with status %d; `bt doctor` checks MPI",
                       status);
    return BT_FAIL(err, BT_FAILED,
                   "a rank died of signal %d (%s)%s; the run can go on from its newest checkpoint",
                   signal_number, strsignal(signal_number),
                   signal_number == SIGKILL ? ", perhaps for lack of memory" : "");
}

bt_status bt_ranks_run(const bt_strings *command, bt_order (*ask)(const void *context),
                       const void *context, int *exit_status, bt_error *err)
{
    static const int awaited[] = {SIGTERM, SIGINT, SIGHUP, SIGUSR1, SIGCHLD};
    sigset_t signals;
    sigemptyset(&signals);
    for (size_t i = 0; i < BT_COUNT(awaited); i++) {
        struct sigaction inherited;
        sigaction(awaited[i], NULL, &inherited);
        if (awaited[i] != SIGHUP || inherited.sa_handler != SIG_IGN) /* as under nohup */
            sigaddset(&signals, awaited[i]);
    }
    signal(SIGCHLD, SIG_DFL);
    sigprocmask(SIG_BLOCK, &signals, NULL);

    running_ranks ranks = {.is_mpirun =
                               !command->incomplete && !strcmp(*command->list.items, MPIRUN)};
    const bt_process process = {.arguments = command, .parent_death_signal = SIGUSR1};
    if (bt_process_start(&process, &ranks.pid, err) != BT_OK)
        return BT_FAIL(err, BT_FAILED, "%s; `bt doctor` says what is missing", err->message);
    while (!has_ended(ranks.pid)) {
        give_order(&ranks, await_signal(&ranks, &signals));
        if (ask)
            give_order(&ranks, ask(context));
    }
    return interpret(&ranks, bt_process_wait(ranks.pid), exit_status, err);
}
