/* bt-coordinator: the daemon, and the helpers that it starts for each job. */
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/log.h"
#include "base/output.h"
#include "coordinator/daemon/server.h"
#include "coordinator/launchers/slurm/excluded_nodes.h"
#include "coordinator/supervisor/supervisor.h"

enum { INHERITED_DESCRIPTORS_MAX = 1024 };

static const char help[] =
    "usage: bt-coordinator [--detach]\n\n"
    "Keeps the jobs of BT_HOME and launches them. bt starts one when it needs to, so run it\n"
    "yourself only under a service manager. Jobs go on while it is stopped.\n\n"
    "  --detach  return once it listens, and leave it running in the background\n\n"
    "example:\n  BT_HOME=/scratch/me/blutrain bt-coordinator\n";

/* Returns in a child with a session of its own. The parent exits with 0 when the child writes to
 * the descriptor returned, or with the child's status if that ends first. */
static int fork_daemon(void)
{
    /* Inherited pipes are closed, or whoever reads them would wait for as long as the daemon runs.
     */
    for (int descriptor = STDERR_FILENO + 1; descriptor < INHERITED_DESCRIPTORS_MAX; descriptor++)
        close(descriptor);
    int ready[2];
    pid_t child = pipe2(ready, O_CLOEXEC) == 0 ? fork() : -1;
    if (child < 0) {
        bt_log(BT_LOG_ERROR, "cannot start the coordinator: %m");
        exit(BT_EXIT_FAILED);
    }
    close(ready[child > 0]);
    if (child > 0)
        exit(read(ready[0], &(char){0}, 1) == 1 ? BT_EXIT_DONE : bt_process_wait(child));
    setsid();
    return ready[1];
}

static bt_status leave_terminal(int ready, bt_error *err)
{
    int nothing = open("/dev/null", O_RDWR | O_CLOEXEC);
    bool left = nothing >= 0 && chdir("/") == 0;
    for (int stream = STDIN_FILENO; left && stream <= STDERR_FILENO; stream++)
        left = dup2(nothing, stream) >= 0;
    if (!left)
        return BT_FAIL(err, BT_FAILED, "cannot leave the terminal: %m");
    close(nothing);
    bt_status status = bt_file_write_all(ready, "", 1, "to the process that started us", err);
    close(ready);
    return status;
}

static bt_status serve(bt_server *server, bool detach, bt_error *err)
{
    int ready = detach ? fork_daemon() : -1;
    BT_TRY(err, bt_server_open(server, err));
    if (!server->holds_home && detach)
        return BT_OK; /* another client has just started one, which is as good */
    if (!server->holds_home)
        return BT_FAIL(err, BT_FAILED,
                       "%s has a coordinator already; `bt coordinator stop` ends it",
                       server->home.folder.text);
    /* The log is optional, so that jobs can be stopped even on a full disk. */
    bt_path log = bt_path_format("%s/coordinator.log", server->home.folder.text);
    if (bt_log_copy_to(log.text, err) == BT_OK)
        chmod(log.text, 0600);
    else
        bt_log(BT_LOG_WARNING, "%s", err->message);
    if (detach)
        BT_TRY(err, leave_terminal(ready, err));
    return bt_server_run(server, err);
}

int main(int argc, char **argv)
{
    bt_error err = {0};
    const char *role = argc == 3 ? argv[1] : "";
    if (strcmp(role, BT_SUPERVISE_HERE) == 0 || strcmp(role, BT_SUPERVISE_IN_SLURM) == 0)
        return bt_supervise(argv[2], strcmp(role, BT_SUPERVISE_IN_SLURM) == 0);
    if (strcmp(role, BT_SUBMIT_TO_SLURM) == 0)
        return bt_slurm_submit_folder(argv[2], &err) == BT_OK ? BT_EXIT_DONE
                                                              : bt_error_report(&err);
    if (strcmp(role, BT_READMIT_NODES) == 0)
        return bt_excluded_nodes_readmit(argv[2], &err) == BT_OK ? BT_EXIT_DONE
                                                                 : bt_error_report(&err);
    if (strcmp(role, BT_RESOLVE_SPEC) == 0) { /* which is bt-submit's work */
        execl(bt_installed_path("bin/bt").text, "bt", role, argv[2], NULL);
        bt_log(BT_LOG_ERROR, "cannot run %s: %m", bt_installed_path("bin/bt").text);
        return BT_EXIT_FAILED;
    }
    bool detach = argc == 2 && strcmp(argv[1], "--detach") == 0;
    if (argc > 1 && !detach) {
        bool asked = strcmp(argv[1], "--help") == 0 || strcmp(argv[1], "-h") == 0;
        fputs(help, asked ? stdout : stderr);
        return bt_stdout_finish(asked ? BT_EXIT_DONE : BT_EXIT_BAD_INPUT);
    }
    signal(SIGCHLD, SIG_DFL);
    bt_server server;
    int exit_status = serve(&server, detach, &err) == BT_OK ? BT_EXIT_DONE : bt_error_report(&err);
    bt_server_close(&server);
    return exit_status;
}
