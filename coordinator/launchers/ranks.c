#include "coordinator/launchers/ranks.h"

#include <dirent.h>
#include <inttypes.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>

#include "base/clock.h"
#include "base/log.h"

enum {
    ASK_EVERY_MS = 100,
    REPEAT_ORDER_SECONDS = 1,
    KILL_TIMEOUT_SECONDS = 6,
    SIGNAL_STATUS = 128
};

static const int stop_signals[] = {SIGTERM, SIGINT, SIGHUP, SIGUSR1};

typedef enum { UNASKED, OPEN_MPI_4, OPEN_MPI_5, OTHER_MPI } mpirun_kind;

/* Open MPI says "mpirun (Open MPI) 4.1.4", or "(OpenRTE)" under another name. */
static mpirun_kind identify_mpirun(void)
{
    static mpirun_kind kind;
    if (kind != UNASKED)
        return kind;
    char version[256] = "";
    bt_process_read(BT_WORDS("mpirun", "--version"), NULL, version, sizeof version, &(bt_error){0});
    const char *name_end = strstr(version, "(Open") ? strchr(version, ')') : NULL;
    if (name_end)
        return kind = strtol(name_end + 1, NULL, 10) >= 5 ? OPEN_MPI_5 : OPEN_MPI_4;
    return kind = OTHER_MPI;
}

/* The worker binds its own threads and reports its own errors, so Open MPI is told to do neither.
 * Hydra (MPICH, Intel MPI, MVAPICH) needs no such options. */
void bt_ranks_add_mpirun(bt_strings *command, int64_t ranks, int64_t per_node)
{
    mpirun_kind kind = identify_mpirun();
    bt_strings_add(command, "mpirun");
    if (kind != OTHER_MPI)
        bt_strings_append(command,
                          BT_WORDS("--allow-run-as-root", "--oversubscribe", "--bind-to", "none"));
    if (kind == OPEN_MPI_4)
        bt_strings_append(command, BT_WORDS("--quiet", "--mca", "odls_base_sigkill_timeout", "0"));
    if (per_node) {
        bt_strings_add(command, kind == OTHER_MPI ? "-ppn" : "--map-by");
        bt_strings_add(command, kind == OTHER_MPI ? "%" PRId64 : "ppr:%" PRId64 ":node", per_node);
    }
    bt_strings_add(command, "-n");
    bt_strings_add(command, "%" PRId64, ranks);
}

void bt_ranks_add_worker(bt_strings *command, const char *spec_path)
{
    bt_strings_append(command,
                      BT_WORDS(bt_installed_path("bin/bt-worker").text, "train", spec_path));
}

void bt_ranks_command(bt_strings *command, int64_t ranks, const char *spec_path)
{
    if (ranks > 1)
        bt_ranks_add_mpirun(command, ranks, 0);
    bt_ranks_add_worker(command, spec_path);
}

static sigset_t held_signals(void)
{
    sigset_t signals;
    sigemptyset(&signals);
    sigaddset(&signals, SIGCHLD);
    for (size_t i = 0; i < BT_COUNT(stop_signals); i++) {
        struct sigaction inherited;
        sigaction(stop_signals[i], NULL, &inherited);
        if (stop_signals[i] != SIGHUP || inherited.sa_handler != SIG_IGN) /* as under nohup */
            sigaddset(&signals, stop_signals[i]);
    }
    return signals;
}

void bt_ranks_hold_signals(void)
{
    sigset_t signals = held_signals();
    sigprocmask(SIG_BLOCK, &signals, NULL);
    /* A batch script ignores USR1 until it gets here, and the ranks would inherit that. */
    signal(SIGUSR1, SIG_DFL);
    signal(SIGCHLD, SIG_DFL);
}

int bt_ranks_await_signal(void)
{
    sigset_t signals = held_signals();
    int received =
        sigtimedwait(&signals, NULL, &(struct timespec){.tv_nsec = ASK_EVERY_MS * 1000000L});
    return received < 0 || received == SIGCHLD ? 0 : received;
}

typedef struct {
    pid_t pid;
    bool has_launcher, is_mpirun, interrupted;
    bt_order order;
    double ordered_at, repeat_at;
} running_ranks;

typedef struct {
    pid_t parent; /* 0 for a process that has gone */
    bool is_ours; /* bt-worker, or its reaper */
} process_entry;

static process_entry describe_process(pid_t pid)
{
    FILE *file = fopen(bt_path_format("/proc/%d/stat", pid).text, "re");
    if (!file)
        return (process_entry){0};
    char line[128]; /* PID (NAME) STATE PARENT ... */
    const char *name_end = fgets(line, sizeof line, file) ? strrchr(line, ')') : NULL;
    fclose(file);
    if (!name_end)
        return (process_entry){0};
    return (process_entry){(pid_t)strtol(name_end + strlen(") S"), NULL, 10),
                           strstr(line, " (bt-")};
}

/* Not every mpirun forwards USR1, so it is sent directly to the ranks on this machine: Open MPI's
 * children, or those of Hydra's proxy. One rank's request stops them all. Returns how many were
 * signalled. */
static int stop_ranks_below(pid_t launcher)
{
    int count = 0;
    DIR *processes = opendir("/proc");
    for (const struct dirent *entry; processes && (entry = readdir(processes));) {
        pid_t pid = (pid_t)strtol(entry->d_name, NULL, 10);
        process_entry process = pid ? describe_process(pid) : (process_entry){0};
        if (!process.is_ours)
            continue;
        process_entry parent = describe_process(process.parent);
        if (process.parent == launcher || (parent.parent == launcher && !parent.is_ours))
            count += kill(pid, SIGUSR1) == 0;
    }
    if (processes)
        closedir(processes);
    return count;
}

/* mpirun and srun answer TERM by killing their ranks, but may wait for ever on a dead node, so KILL
 * follows. A signal that comes before the ranks exist is lost, so it is repeated. */
static void give_order(running_ranks *ranks, bt_order order)
{
    double now = bt_clock_seconds();
    if (order > ranks->order) {
        ranks->order = order;
        ranks->ordered_at = ranks->repeat_at = now;
    }
    if (ranks->order == BT_ORDER_RUN || now < ranks->repeat_at)
        return;
    ranks->repeat_at = now + REPEAT_ORDER_SECONDS;
    bool is_patient = ranks->has_launcher && now < ranks->ordered_at + KILL_TIMEOUT_SECONDS;
    if (ranks->order == BT_ORDER_KILL)
        kill(ranks->pid, is_patient ? SIGTERM : SIGKILL);
    else if (!ranks->is_mpirun || (!stop_ranks_below(ranks->pid) && identify_mpirun() == OTHER_MPI))
        kill(ranks->pid, SIGUSR1); /* under Slurm, Hydra starts even this node's ranks by srun */
}

static bt_order await_signal(running_ranks *ranks, bt_ranks_control *control)
{
    int received = bt_ranks_await_signal();
    if (!received)
        return BT_ORDER_RUN;
    control->signal = received;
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

bt_status bt_ranks_run(const bt_strings *command, bt_ranks_control *control, int *exit_status,
                       bt_error *err)
{
    running_ranks ranks = {0};
    const bt_process process = {command, .output = control->output, .parent_death_signal = SIGUSR1};
    if (bt_process_start(&process, &ranks.pid, err) != BT_OK)
        return BT_FAIL(err, BT_FAILED, "%s; `bt doctor` says what is missing", err->message);
    ranks.has_launcher = strcmp(basename(*command->list.items), "bt-worker") != 0;
    ranks.is_mpirun = strcmp(*command->list.items, "mpirun") == 0;
    while (!has_ended(ranks.pid)) {
        give_order(&ranks, await_signal(&ranks, control));
        if (control->ask)
            give_order(&ranks, control->ask(control->context));
    }
    return interpret(&ranks, bt_process_wait(ranks.pid), exit_status, err);
}
