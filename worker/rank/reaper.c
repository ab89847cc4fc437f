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

char *bt_keeper_fork(const char *ending_path)
{
    char *last_words =
        mmap(NULL, BT_LAST_WORDS_BYTES, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    last_words = last_words == MAP_FAILED ? NULL : last_words;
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
        return last_words;

    prctl(PR_SET_NAME, "bt-keeper");
    sigaddset(&signals, SIGCHLD);
    sigprocmask(SIG_BLOCK, &signals, NULL);
    int status = await_rank(rank, &signals);
    Bt__Ending ending = BT__ENDING__INIT;
    ending.signal = WIFSIGNALED(status) ? WTERMSIG(status) : 0;
    ending.exit_status = ending.signal ? SIGNAL_STATUS + ending.signal : WEXITSTATUS(status);
    ending.at = bt_clock_date();
    ending.is_alone = true;
    ending.operation = last_words;
    /* What the rank has recorded itself stands. */
    bt_record_write(ending_path, &ending.base, BT_RECORD_FIRST, &(bt_error){0});
    _exit((int)ending.exit_status);
}
