#include "worker/rank/watchdog.h"

#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/activity.h"
#include "base/array.h"
#include "base/clock.h"
#include "base/launch.h"
#include "base/limits.h"
#include "base/log.h"
#include "base/nfs.h"
#include "proto/attempt.h"
#include "worker/rank/reaper.h"

enum { SAMPLE_MS = 20, LOST_LINK_GRACE_SECONDS = 1 };

struct bt_watchdog {
    bt_attempt attempt;
    int rank;
    double heartbeat_seconds;
    char *last_operation; /* or NULL */
    /* Read before the thread starts: a getenv there would race with MPI_Init's setenv. */
    bt_path host, limits;
    bt_job_info *job_info;
    pthread_t thread;
    atomic_bool is_training, is_stopping;
    bool has_diverged, has_culprit, has_lost_link;
    int culprit;
};

static void beat(const bt_watchdog *watchdog, bt_heartbeat *heartbeat, bt_activity activity)
{
    if (bt_attempt_is_superseded(watchdog->attempt))
        _exit(BT_EXIT_FAILED);
    heartbeat->beats++;
    heartbeat->operations = (int64_t)activity.count;
    heartbeat->operation = (char *)activity.operation;
    heartbeat->idle_seconds = bt_clock_seconds() - activity.seconds;
    heartbeat->device_operations = (int64_t)activity.device_count;
    heartbeat->device_is_busy = activity.device_is_busy;
    heartbeat->device_operation =
        activity.device_operation ? (char *)activity.device_operation : "";
    heartbeat->is_training = watchdog->is_training;
    bt_record_write(bt_heartbeat_path(watchdog->attempt, watchdog->rank).text, &heartbeat->base,
                    BT_RECORD_VOLATILE, &(bt_error){0});
    if (watchdog->rank > 0) /* one rank's request stops them all */
        return;
    bt_nfs_revalidate_parent(bt_stop_path(watchdog->attempt).text);
    if (bt_file_exists(bt_stop_path(watchdog->attempt).text))
        kill(getpid(), SIGUSR1);
}

static void *watch(void *argument)
{
    bt_watchdog *watchdog = argument;
    bt_heartbeat heartbeat = BT__PULSE__INIT;
    heartbeat.host = watchdog->host.text;
    heartbeat.limits = watchdog->limits.text;
    for (double before = bt_clock_seconds(), next_beat = 0; !watchdog->is_stopping;) {
        bt_activity activity = bt_activity_last();
        if (watchdog->last_operation)
            strncpy(watchdog->last_operation, activity.operation, BT_LAST_OPERATION_BYTES - 1);
        double now = bt_clock_seconds();
        heartbeat.seconds += now - before;
        if (strcmp(activity.operation, BT_ACTIVITY_WAITING) == 0)
            heartbeat.waiting_seconds +=
                BT_MIN(now - before, 2e-3 * SAMPLE_MS); /* or it was frozen */
        before = now;
        if (now >= next_beat) {
            beat(watchdog, &heartbeat, activity);
            next_beat = now + watchdog->heartbeat_seconds;
        }
        usleep(SAMPLE_MS * 1000);
    }
    return NULL;
}

static bool start_thread(bt_watchdog *watchdog)
{
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_BLOCK, &all, &before);
    bool started = pthread_create(&watchdog->thread, NULL, watch, watchdog) == 0;
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    return started;
}

/* When this rank ends, the launcher kills the others' reapers. If the link was lost because a peer
 * died, that one's reaper first needs time to say so. */
static void record_abort(void *context, const char *cause)
{
    bt_watchdog *watchdog = context;
    sleep(LOST_LINK_GRACE_SECONDS);
    watchdog->has_lost_link = true;
    bt_watchdog_record_exit(watchdog, BT_EXIT_FAILED, cause, true);
}

static bt_watchdog *running;

/* On an error that it takes for fatal, such as reading from a dead peer, MPICH calls no error
 * handler but exit(). */
static void record_exit_within_mpi(void)
{
    if (running && strcmp(bt_activity_last().operation, BT_ACTIVITY_WAITING) == 0)
        record_abort(running, "an MPI call has failed, and ended the rank");
}

bt_watchdog *bt_watchdog_start(void)
{
    const char *folder = getenv(BT_JOB_FOLDER_VARIABLE), *number = getenv(BT_ATTEMPT_VARIABLE);
    const char *heartbeat_seconds = getenv(BT_HEARTBEAT_SECONDS_VARIABLE);
    if (!folder || !number || !heartbeat_seconds)
        return NULL;
    bt_attempt attempt = {folder, strtoll(number, NULL, 10)};
    bt_path_refresh(bt_attempt_folder(attempt).text);
    if (bt_attempt_is_superseded(attempt))
        _exit(BT_EXIT_FAILED);
    char *last_operation = bt_reaper_fork(bt_exit_record_path(attempt, bt_launch_rank()).text);
    bt_activity_note("starting MPI");
    bt_watchdog *watchdog = malloc(sizeof *watchdog);
    if (watchdog)
        *watchdog = (bt_watchdog){attempt,
                                  bt_launch_rank(),
                                  .heartbeat_seconds = strtod(heartbeat_seconds, NULL),
                                  .last_operation = last_operation,
                                  .host = bt_node_name(),
                                  .limits = bt_limits_text()};
    if (!watchdog || !start_thread(watchdog)) {
        bt_log(BT_LOG_WARNING, "cannot start the watchdog, so this rank will be reported as hung");
        free(watchdog);
        return NULL;
    }
    watchdog->job_info = bt_record_read(bt_job_info_path(folder).text, &bt__charter__descriptor);
    bt_activity_on_abort(record_abort, watchdog);
    atexit(record_exit_within_mpi);
    return running = watchdog;
}

void bt_watchdog_stop(bt_watchdog *watchdog)
{
    if (!watchdog)
        return;
    bt_activity_on_abort(NULL, NULL);
    running = NULL;
    watchdog->is_stopping = true;
    pthread_join(watchdog->thread, NULL);
    bt_message_free(watchdog->job_info);
    free(watchdog);
}

bt_reporter *bt_watchdog_open_reporter(const bt_watchdog *watchdog)
{
    return watchdog ? bt_reporter_open(watchdog->job_info, watchdog->attempt.number) : NULL;
}

void bt_watchdog_note_step(bt_watchdog *watchdog)
{
    if (watchdog)
        watchdog->is_training = true;
}

void bt_watchdog_note_divergence(bt_watchdog *watchdog)
{
    if (watchdog)
        watchdog->has_diverged = true;
}

void bt_watchdog_note_culprit(bt_watchdog *watchdog, int rank)
{
    if (!watchdog)
        return;
    watchdog->has_culprit = true;
    watchdog->culprit = rank;
}

void bt_watchdog_record_exit(const bt_watchdog *watchdog, int exit_status, const char *failure,
                             bool is_alone)
{
    if (!watchdog)
        return;
    bt_exit_record exit_record = BT__ENDING__INIT;
    exit_record.exit_status = exit_status;
    exit_record.at = bt_clock_date();
    exit_record.failure = (char *)failure;
    exit_record.is_alone = is_alone;
    exit_record.has_diverged = watchdog->has_diverged;
    exit_record.has_lost_link = watchdog->has_lost_link;
    exit_record.has_culprit = watchdog->has_culprit;
    exit_record.culprit = watchdog->culprit;
    exit_record.operation = (char *)bt_activity_last().operation;
    bt_record_write(bt_exit_record_path(watchdog->attempt, watchdog->rank).text, &exit_record.base,
                    BT_RECORD_EXCLUSIVE, &(bt_error){0});
}
