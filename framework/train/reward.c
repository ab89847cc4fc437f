#include "train/reward.h"

#include <fcntl.h>
#include <math.h>
#include <poll.h>
#include <signal.h>
#include <spawn.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/activity.h"
#include "base/clock.h"
#include "base/files.h"
#include "base/printable.h"

enum { READ_END, WRITE_END };
enum { LINE_BYTES_MAX = 256, POLL_MILLISECONDS = 200, EXIT_POLL_MILLISECONDS = 1 };

typedef struct {
    const bt_spec *spec;
    const bt_text *lines;
    size_t count, sent, received;
    double *rewards;
    int input[2], output[2];
    pid_t pid, group; /* the first is 0 once it has been waited for */
    int status;
    char line[LINE_BYTES_MAX + 1];
    size_t line_length;
} program;

static void close_end(int *end)
{
    if (*end >= 0)
        close(*end);
    *end = -1;
}

/* In a process group of its own, so that Ctrl-C lets the step finish, and so that its children can
 * be ended with it. */
static int spawn(program *p, char *const *arguments)
{
    posix_spawn_file_actions_t actions;
    posix_spawnattr_t attributes;
    sigset_t all, none;
    sigfillset(&all);
    sigemptyset(&none);
    posix_spawn_file_actions_init(&actions);
    posix_spawnattr_init(&attributes);
    posix_spawnattr_setsigdefault(&attributes, &all);
    posix_spawnattr_setsigmask(&attributes, &none);
    posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETPGROUP | POSIX_SPAWN_SETSIGDEF |
                                              POSIX_SPAWN_SETSIGMASK);
    const char *folder = p->spec->objective.reward_folder;
    int problem = posix_spawn_file_actions_adddup2(&actions, p->input[READ_END], STDIN_FILENO);
    if (!problem)
        problem = posix_spawn_file_actions_adddup2(&actions, p->output[WRITE_END], STDOUT_FILENO);
    if (!problem && folder)
        problem = posix_spawn_file_actions_addchdir_np(&actions, folder);
    if (!problem)
        problem = posix_spawnp(&p->group, arguments[0], &actions, &attributes, arguments, environ);
    posix_spawn_file_actions_destroy(&actions);
    posix_spawnattr_destroy(&attributes);
    return problem;
}

static bt_status start(program *p, bt_error *err)
{
    const bt_spec_objective *objective = &p->spec->objective;
    if (pipe2(p->input, O_CLOEXEC) != 0 || pipe2(p->output, O_CLOEXEC) != 0 ||
        fcntl(p->input[WRITE_END], F_SETFL, O_NONBLOCK) != 0)
        return BT_FAIL(err, BT_FAILED, "cannot be given a pipe: %m");
    char **arguments = calloc(objective->reward.count + 1, sizeof *arguments);
    if (!arguments)
        return BT_OUT_OF_MEMORY(err);
    memcpy(arguments, objective->reward.items, objective->reward.count * sizeof *arguments);
    signal(SIGPIPE, SIG_IGN);
    const int problem = spawn(p, arguments);
    free(arguments);
    close_end(&p->input[READ_END]);
    close_end(&p->output[WRITE_END]);
    p->pid = p->group = problem ? 0 : p->group;
    errno = problem;
    return problem ? BT_FAIL_ERRNO(err,
                                   "cannot be started in %s: %m; objective.reward is a list of a "
                                   "program and its arguments, with no shell",
                                   objective->reward_folder ? objective->reward_folder : ".")
                   : BT_OK;
}

static bt_status take_line(program *p, bt_error *err)
{
    char *end;
    p->line[p->line_length] = '\0';
    const double number = strtod(p->line, &end);
    const bool is_number =
        end > p->line && end + strspn(end, " \t\r") == p->line + p->line_length && isfinite(number);
    if (!is_number || p->line_length == LINE_BYTES_MAX)
        return BT_FAIL(err, BT_BAD_INPUT,
                       "wrote '%.80s' in line %zu; it must write one finite number a line, and "
                       "anything else to standard error",
                       bt_printable(p->line).text, p->received + 1);
    if (p->received == p->count)
        return BT_FAIL(err, BT_BAD_INPUT,
                       "wrote more than %zu lines; it must write one for each that it reads",
                       p->count);
    p->rewards[p->received++] = number;
    p->line_length = 0;
    return BT_OK;
}

static bt_status receive(program *p, bt_error *err)
{
    char bytes[4096];
    const ssize_t size = read(p->output[READ_END], bytes, sizeof bytes);
    if (size < 0)
        return errno == EINTR ? BT_OK : BT_FAIL(err, BT_FAILED, "cannot be read from: %m");
    for (ssize_t i = 0; i < size; i++) {
        if (bytes[i] != '\n')
            p->line[p->line_length++] = bytes[i];
        if (bytes[i] == '\n' || p->line_length == LINE_BYTES_MAX)
            BT_TRY(err, take_line(p, err));
    }
    if (size == 0)
        close_end(&p->output[READ_END]);
    return BT_OK;
}

/* A program that stops reading is judged by what it writes, and by how it ends. */
static void send_more(program *p)
{
    const ssize_t size =
        write(p->input[WRITE_END], p->lines->items + p->sent, p->lines->count - p->sent);
    p->sent += size > 0 ? (size_t)size : 0;
    if (p->sent == p->lines->count || (size < 0 && errno != EAGAIN && errno != EINTR))
        close_end(&p->input[WRITE_END]);
}

/* Ends once the program has, and its output has been read: a child of its may hold the pipe open.
 */
static bt_status exchange(program *p, bt_error *err)
{
    for (double moved_at = bt_clock_seconds();;) {
        bt_activity_note("waiting for the reward program");
        struct pollfd ends[] = {{p->input[WRITE_END], POLLOUT, 0},
                                {p->output[READ_END], POLLIN, 0}};
        const int wait = !p->pid                   ? 0
                         : p->output[READ_END] < 0 ? EXIT_POLL_MILLISECONDS
                                                   : POLL_MILLISECONDS;
        const int ready = poll(ends, 2, wait);
        if (ready >= 0 && !p->pid && !ends[1].revents)
            return BT_OK;
        if (ends[0].revents)
            send_more(p);
        if (ends[1].revents)
            BT_TRY(err, receive(p, err));
        if (p->pid && waitpid(p->pid, &p->status, WNOHANG) == p->pid)
            p->pid = 0;
        moved_at = ready > 0 ? bt_clock_seconds() : moved_at;
        if (p->pid && bt_clock_seconds() - moved_at > p->spec->recovery.stall)
            return BT_FAIL(err, BT_BAD_INPUT,
                           "has hung for %.0f s after %zu of %zu rewards; mend it, or raise "
                           "recovery.stall if it is only slow",
                           p->spec->recovery.stall, p->received, p->count);
    }
}

static bt_status check_outcome(program *p, bt_error *err)
{
    if (WIFSIGNALED(p->status)) {
        const int number = WTERMSIG(p->status);
        const bool is_from_outside = number == SIGTERM || number == SIGKILL || number == SIGUSR1;
        return BT_FAIL(err, is_from_outside ? BT_FAILED : BT_BAD_INPUT,
                       "was ended by signal %d (%s)", number, strsignal(number));
    }
    if (WEXITSTATUS(p->status) != 0)
        return BT_FAIL(err, BT_BAD_INPUT, "exited with status %d; its own message is above",
                       WEXITSTATUS(p->status));
    if (p->line_length)
        BT_TRY(err, take_line(p, err));
    if (p->received < p->count)
        return BT_FAIL(err, BT_BAD_INPUT,
                       "wrote %zu rewards for %zu completions; it must write one for each line",
                       p->received, p->count);
    return BT_OK;
}

bt_status bt_reward_run(const bt_spec *spec, const bt_text *lines, size_t count, double *rewards,
                        bt_error *err)
{
    program p = {spec, lines, count, .rewards = rewards, .input = {-1, -1}, .output = {-1, -1}};
    bt_status status = start(&p, err);
    if (status == BT_OK)
        status = exchange(&p, err);
    if (status == BT_OK)
        status = check_outcome(&p, err);
    if (p.pid) {
        kill(-p.group, SIGKILL);
        waitpid(p.pid, NULL, 0);
    }
    for (int end = READ_END; end <= WRITE_END; end++) {
        close_end(&p.input[end]);
        close_end(&p.output[end]);
    }
    return status == BT_OK ? BT_OK
                           : BT_FAIL(err, status, "the reward program %.200s %s",
                                     spec->objective.reward.items[0], err->message);
}
