#include "coordinator/attempt.h"

#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "coordinator/home.h"

static bt_path folder_of(const Bt__Job *job)
{
    return bt_path_format("%s/attempt-%" PRId64, job->folder, job->attempts);
}

static bt_path file_in(const char *folder, const char *name)
{
    return bt_path_format("%s/%s", folder, name);
}

static bt_status put_file(const char *folder, const char *name, const char *text, bt_error *err)
{
    return bt_file_replace(file_in(folder, name).text, text, strlen(text), err);
}

static bt_status start_supervisor(const Bt__Job *job, const Bt__Submission *submission,
                                  const bt_strings *environment, int lock, bt_error *err)
{
    int log = open(bt_job_log_path(job).text, O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0666);
    if (log < 0)
        return BT_FAIL(err, BT_FAILED, "cannot write %s: %m", bt_job_log_path(job).text);
    dprintf(log, BT_ATTEMPT_HEADING "%" PRId64 " of job %" PRId64 " ---\n", job->attempts, job->id);
    bt_strings arguments = {0};
    bt_strings_add(&arguments, "%s", bt_installed_path("bin/bt-coordinator").text);
    bt_strings_add(&arguments, BT_SUPERVISE_FLAG);
    bt_strings_add(&arguments, "%s", folder_of(job).text);
    bt_ranks_command(&arguments, job->ranks, bt_job_spec_path(job).text);
    if (submission->allow_change)
        bt_strings_add(&arguments, "--allow-change");
    const bt_process supervisor = {
        .arguments = &arguments,
        .environment = environment,
        /* The spec's paths are absolute, so the job can do without a folder that has gone. */
        .folder =
            bt_folder_exists(submission->working_folder) ? submission->working_folder : job->folder,
        .output = log,
        .errors = log,
        .handed_down = lock,
    };
    bt_status status = bt_process_start(&supervisor, &(pid_t){0}, err);
    bt_strings_clear(&arguments);
    close(log);
    return status;
}

bt_status bt_attempt_start(const Bt__Job *job, const Bt__Submission *submission,
                           const bt_strings *environment, bt_error *err)
{
    bt_path folder = folder_of(job);
    int lock;
    BT_TRY(err, bt_folder_create(folder.text, err));
    BT_TRY(err, bt_lock_take(file_in(folder.text, "lock").text, &lock, err));
    if (lock < 0)
        return BT_FAIL(err, BT_FAILED, "another process holds %s/lock", folder.text);
    bt_status status = start_supervisor(job, submission, environment, lock, err);
    close(lock);
    return status;
}

bt_status bt_attempt_order(const Bt__Job *job, bt_order order, bt_error *err)
{
    return put_file(folder_of(job).text, order == BT_ORDER_KILL ? "kill" : "stop", "", err);
}

bt_outcome bt_attempt_outcome(const Bt__Job *job)
{
    bt_path folder = folder_of(job);
    /* The lock comes first: once it is free, nothing else here changes. */
    bool alive = bt_lock_is_held(file_in(folder.text, "lock").text);
    char status[16];
    FILE *file = fopen(file_in(folder.text, "exit").text, "re");
    bool exited = file && fgets(status, sizeof status, file);
    if (file)
        fclose(file);
    if (exited)
        return (bt_outcome){BT_ATTEMPT_EXITED, (int)strtol(status, NULL, 10)};
    if (alive)
        return (bt_outcome){BT_ATTEMPT_RUNNING, 0};
    bool started = bt_file_exists(file_in(folder.text, "started").text);
    return (bt_outcome){started ? BT_ATTEMPT_LOST : BT_ATTEMPT_NEVER_STARTED, BT_EXIT_FAILED};
}

static bt_order read_order(const void *folder)
{
    if (bt_file_exists(file_in(folder, "kill").text))
        return BT_ORDER_KILL;
    return bt_file_exists(file_in(folder, "stop").text) ? BT_ORDER_STOP : BT_ORDER_RUN;
}

int bt_attempt_supervise(char *const *arguments)
{
    const char *folder = *arguments++;
    bt_strings command = {0};
    while (*arguments)
        bt_strings_add(&command, "%s", *arguments++);
    bt_error err = {0};
    int exit_status;
    if (put_file(folder, "started", "", &err) != BT_OK ||
        bt_ranks_run(&command, read_order, folder, &exit_status, &err) != BT_OK)
        exit_status = bt_error_report(&err);
    bt_strings_clear(&command);
    if (put_file(folder, "exit", bt_path_format("%d\n", exit_status).text, &err) != BT_OK)
        return bt_error_report(&err);
    return exit_status;
}
