#include "coordinator/cli/follow.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/log.h"
#include "base/nfs.h"
#include "base/output.h"
#include "base/units.h"
#include "coordinator/cli/client.h"
#include "coordinator/job/job_folder.h"
#include "coordinator/job/progress.h"

enum { POLL_MS = 100, PLAIN_PROGRESS_SECONDS = 2 };

off_t bt_log_end(const Bt__Job *job)
{
    struct stat info;
    return stat(bt_job_log_path(job->folder).text, &info) == 0 ? info.st_size : 0;
}

void bt_copy_log(const Bt__Job *job, bt_following *following)
{
    bt_nfs_revalidate(job->folder);
    FILE *log = fopen(bt_job_log_path(job->folder).text, "re");
    if (!log)
        return;
    fseeko(log, following->log_offset, SEEK_SET);
    char *line = NULL;
    size_t capacity = 0;
    for (ssize_t length; (length = getline(&line, &capacity, log)) > 0;) {
        if (line[length - 1] == '\n')
            line[length - 1] = '\0';
        else if (bt_job_is_active(job))
            break;
        following->log_offset += length;
        bt_mask_control_characters(line);
        if (following->log_to == stderr)
            bt_log(BT_LOG_INFO, "%s", line); /* which clears the progress bar first */
        else
            fprintf(following->log_to, "%s\n", line);
    }
    fflush(following->log_to);
    free(line);
    fclose(log);
}

static bt_path describe_progress(const Bt__Job *job)
{
    if (job->state == BT__STATE__QUEUED)
        return bt_path_format("queued%s%s", *job->reason ? ", " : "", job->reason);
    if (job->wanted_state != BT__STATE__RUNNING)
        return bt_path_format("stopping after a checkpoint");
    if (isnan(bt_seconds_left(job)))
        return bt_path_format("starting");
    return bt_path_format("%" PRId64 "/%" PRId64 "  loss %.4f  %s tokens/s  %s left", job->step,
                          job->steps, job->loss, bt_count_text(job->tokens_per_s).text,
                          bt_seconds_text(bt_seconds_left(job)).text);
}

typedef struct {
    bt_path line;
    double at;
} shown_progress;

static void show_progress(const Bt__Job *job, const bt_following *following, shown_progress *last)
{
    bt_path line = describe_progress(job);
    if (!isatty(STDERR_FILENO)) {
        /* A running job's log has lines of progress already. */
        if ((following->log_to && (job->state == BT__STATE__RUNNING || !*job->reason)) ||
            strcmp(line.text, last->line.text) == 0 ||
            bt_clock_seconds() < last->at + PLAIN_PROGRESS_SECONDS)
            return;
        *last = (shown_progress){line, bt_clock_seconds()};
    }
    const char *sparkline = following->watch ? bt_watch_sparkline(following->watch, job) : "";
    /* A full progress bar would end its line while the job is still active. */
    bt_log_progress((double)job->step / ((double)job->steps + 1), "%s%s%s", line.text,
                    *sparkline ? "  " : "", sparkline);
}

bt_status bt_follow(Bt__Job **job, bt_following following, bt_error *err)
{
    for (shown_progress last = {.at = -INFINITY};;) {
        if (following.log_to)
            bt_copy_log(*job, &following);
        if (following.log_to == stdout)
            BT_TRY(err, bt_stdout_flush(err));
        if (following.watch && isatty(STDERR_FILENO))
            bt_watch_draw(following.watch, *job, describe_progress(*job).text);
        else if (following.shows_progress && bt_job_is_active(*job))
            show_progress(*job, &following, &last);
        if (!bt_job_is_active(*job))
            return BT_OK;
        usleep(POLL_MS * 1000);
        BT_TRY(err, bt_client_fetch_job((*job)->id, job, err));
    }
}

static bool log_gives_reason(const Bt__Job *job)
{
    bt_mapping log;
    bool found = bt_file_map(bt_job_log_path(job->folder).text, &log, &(bt_error){0}) == BT_OK &&
                 log.size && memmem(log.bytes, log.size, job->reason, strlen(job->reason));
    bt_file_unmap(&log);
    return found;
}

bt_status bt_conclude(const Bt__Job *job, bool log_was_shown, bt_invocation *call, bt_error *err)
{
    const char *state = bt_state_name(job->state);
    if (job->state == BT__STATE__SUCCEEDED && strcmp(job->output, job->folder) != 0)
        bt_log(BT_LOG_INFO, "job %" PRId64 " succeeded; its run folder is %s", job->id,
               job->output);
    else if (job->state == BT__STATE__SUCCEEDED || (log_was_shown && log_gives_reason(job)))
        bt_log(BT_LOG_INFO, "job %" PRId64 " %s", job->id, state);
    else
        bt_log(BT_LOG_INFO, "job %" PRId64 " %s at step %" PRId64 ": %s", job->id, state, job->step,
               job->reason);

    if (job->state == BT__STATE__SUCCEEDED)
        call->exit_status = BT_EXIT_DONE;
    else if (job->state == BT__STATE__PAUSED)
        call->exit_status = BT_EXIT_STOPPED;
    else
        call->exit_status =
            job->exit_status == BT_EXIT_BAD_INPUT ? BT_EXIT_BAD_INPUT : BT_EXIT_FAILED;
    return call->json ? bt_print_json(bt_job_to_json(job), err) : BT_OK;
}
