#include "coordinator/job/process.h"

#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

void bt_strings_add(bt_strings *strings, const char *format, ...)
{
    char *string;
    va_list arguments;
    va_start(arguments, format);
    if (BT_RESERVE(strings->list, strings->list.count + 2) &&
        vasprintf(&string, format, arguments) >= 0) {
        strings->list.items[strings->list.count++] = string;
        strings->list.items[strings->list.count] = NULL;
    } else {
        strings->incomplete = true;
    }
    va_end(arguments);
}

void bt_strings_append(bt_strings *strings, const char *const *words)
{
    while (*words)
        bt_strings_add(strings, "%s", *words++);
}

void bt_strings_clear(bt_strings *strings)
{
    BT_EACH(string, strings->list)
        free(*string);
    free(strings->list.items);
    *strings = (bt_strings){0};
}

/* Runs in the child, and returns only on failure. */
static void execute(const bt_process *process)
{
    sigset_t none;
    sigemptyset(&none);
    sigprocmask(SIG_SETMASK, &none, NULL);
    int nothing = open("/dev/null", O_RDONLY | O_CLOEXEC);
    if (setsid() < 0 || dup2(nothing, STDIN_FILENO) < 0 ||
        (process->output && dup2(process->output, STDOUT_FILENO) < 0) ||
        (process->errors && dup2(process->errors, STDERR_FILENO) < 0) ||
        (process->inherited && fcntl(process->inherited, F_SETFD, 0) != 0) ||
        (process->folder && chdir(process->folder) != 0) ||
        prctl(PR_SET_PDEATHSIG, process->parent_death_signal) != 0)
        return;
    char *const *arguments = process->arguments->list.items;
    execvpe(arguments[0], arguments,
            process->environment ? process->environment->list.items : environ);
}

bt_status bt_process_start(const bt_process *process, pid_t *pid, bt_error *err)
{
    if (process->arguments->incomplete ||
        (process->environment && process->environment->incomplete))
        return BT_OUT_OF_MEMORY(err);
    /* A successful exec closes the pipe, and a failed one sends its errno through it. */
    int verdict[2], failure = 0;
    if (pipe2(verdict, O_CLOEXEC) != 0)
        return BT_FAIL(err, BT_FAILED, "cannot make a pipe: %m");
    *pid = fork();
    if (*pid == 0) {
        execute(process);
        _exit(write(verdict[1], &errno, sizeof errno) < 0 ? 126 : 127);
    }
    if (*pid < 0)
        failure = errno;
    close(verdict[1]);
    if (read(verdict[0], &failure, sizeof failure) > 0)
        bt_process_wait(*pid);
    close(verdict[0]);
    if (failure)
        return BT_FAIL(err, BT_FAILED, "cannot run %s%s%s: %s", process->arguments->list.items[0],
                       process->folder ? " in " : "", process->folder ? process->folder : "",
                       strerror(failure));
    return BT_OK;
}

int bt_process_wait(pid_t pid)
{
    int status;
    if (TEMP_FAILURE_RETRY(waitpid(pid, &status, 0)) < 0)
        return BT_EXIT_FAILED;
    return WIFSIGNALED(status) ? 128 + WTERMSIG(status) : WEXITSTATUS(status);
}

int bt_capture_open(void)
{
    return memfd_create("output", MFD_CLOEXEC);
}

void bt_capture_read(int capture, char *text, size_t size)
{
    ssize_t length = pread(capture, text, size - 1, 0);
    length = BT_MAX(length, 0);
    text[length - (length > 0 && text[length - 1] == '\n')] = '\0';
    close(capture);
}

bt_status bt_process_read(const char *const *words, const bt_strings *environment, char *output,
                          size_t size, bt_error *err)
{
    bt_strings arguments = {0};
    bt_strings_append(&arguments, words);
    const bt_process process = {&arguments, environment, .output = bt_capture_open(),
                                .errors = bt_capture_open()};
    pid_t pid;
    bt_status status = bt_process_start(&process, &pid, err);
    int exit_status = status == BT_OK ? bt_process_wait(pid) : 0;
    bt_strings_clear(&arguments);
    char error_output[BT_ERROR_MESSAGE_MAX / 2];
    bt_capture_read(process.output, output, size);
    bt_capture_read(process.errors, error_output, sizeof error_output);
    static const char label[] = "error: ";
    if (exit_status != 0 && *error_output)
        return BT_FAIL(err, exit_status == BT_EXIT_BAD_INPUT ? BT_BAD_INPUT : BT_FAILED, "%s",
                       error_output +
                           (strncmp(error_output, label, strlen(label)) ? 0 : strlen(label)));
    if (exit_status != 0)
        return BT_FAIL(err, BT_FAILED, "%s ended with status %d", *words, exit_status);
    return status;
}

bt_status bt_process_exec(const bt_strings *arguments, bt_error *err)
{
    if (arguments->incomplete)
        return BT_OUT_OF_MEMORY(err);
    execvp(arguments->list.items[0], arguments->list.items);
    return BT_FAIL(err, BT_FAILED, "cannot run %s: %m", arguments->list.items[0]);
}
