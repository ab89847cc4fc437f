#include "worker/rank/reaper.h"

#include <signal.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/clock.h"
#include "proto/record.h"

enum { SIGNAL_STATUS = 128 };

static int await_rank(pid_t rank, const sigset_t *signals)
{
    int status = 0;
    while (waitpid(rank, &status, WNOHANG) == 0) {
        int received = sigwaitinfo(signals, NULL);
        if (received > 0 && received != SIGCHLD)
            kill(rank, received);
    }
    return status;
}

char *bt_reaper_fork(const char *exit_record_path)
{
    char *last_operation = mmap(NULL, BT_LAST_OPERATION_BYTES, PROT_READ | PROT_WRITE,
                                MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    last_operation = last_operation == MAP_FAILED ? NULL : last_operation;
    sigset_t signals;
    sigemptyset(&signals);
    sigaddset(&signals, SIGTERM);
    sigaddset(&signals, SIGUSR1);
    sigaddset(&signals, SIGINT);
    sigprocmask(SIG_BLOCK, &signals, NULL);
    signal(SIGCHLD, SIG_DFL);
    pid_t rank = fork();
    if (rank == 0)
        prctl(PR_SET_PDEATHSIG, SIGKILL);
    if (rank <= 0)
        return last_operation;

    prctl(PR_SET_NAME, "bt-reaper");
    sigaddset(&signals, SIGCHLD);
    sigprocmask(SIG_BLOCK, &signals, NULL);
    int status = await_rank(rank, &signals);
    bt_exit_record exit_record = BT__ENDING__INIT;
    exit_record.signal = WIFSIGNALED(status) ? WTERMSIG(status) : 0;
    exit_record.exit_status =
        exit_record.signal ? SIGNAL_STATUS + exit_record.signal : WEXITSTATUS(status);
    exit_record.at = bt_clock_date();
    exit_record.is_alone = true;
    exit_record.operation = last_operation;
    /* What the rank has recorded itself stands. */
    bt_record_write(exit_record_path, &exit_record.base, BT_RECORD_EXCLUSIVE, &(bt_error){0});
    _exit((int)exit_record.exit_status);
}
