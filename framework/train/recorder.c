#include "train/recorder.h"

#include <stdlib.h>
#include <string.h>

#include "base/activity.h"
#include "base/thread.h"

static const char writing[] = "writing metrics";

/* It owns all that its metrics point to. */
typedef struct record {
    struct record *next;
    size_t bytes;
    bt_metrics metrics;
    bt_rank_times ranks[];
} record;

struct bt_recorder {
    bt_recorder_settings settings;
    bt_thread thread;

    pthread_mutex_t mutex; /* guards the rest */
    pthread_cond_t changed;
    record *first, *last; /* `first` stays queued while it is being written */
    size_t steps, bytes;
    bool is_stopping;
    bt_error lost_line, lost_folder;
};

static void free_record(record *r)
{
    bt_metric_list_clear(&r->metrics.named);
    free((char *)r->metrics.sample);
    free(r);
}

/* NULL when memory runs out. */
static record *copy_record(const bt_metrics *metrics, int ranks)
{
    const size_t times = (size_t)ranks * sizeof(bt_rank_times);
    record *r = malloc(sizeof *r + times);
    if (!r)
        return NULL;
    *r = (record){NULL, sizeof *r + times, *metrics};
    r->metrics.ranks = memcpy(r->ranks, metrics->ranks, times);
    r->metrics.named = (bt_metric_list){0};
    r->metrics.sample = metrics->sample ? strdup(metrics->sample) : NULL;
    if ((metrics->sample && !r->metrics.sample) ||
        bt_metric_list_add(&r->metrics.named, "", metrics->named.items, metrics->named.count,
                           &(bt_error){0}) != BT_OK) {
        free_record(r);
        return NULL;
    }
    r->bytes += metrics->sample ? strlen(metrics->sample) : 0;
    BT_EACH(metric, metrics->named)
        r->bytes += sizeof *metric + strlen(metric->name);
    return r;
}

static void keep_failure(bt_recorder *recorder, bt_error *kept, const bt_error *err)
{
    pthread_mutex_lock(&recorder->mutex);
    if (kept->status == BT_OK)
        *kept = *err;
    pthread_mutex_unlock(&recorder->mutex);
}

/* Lines go on to a folder that has been moved, since the run will save its step there. */
static bool write_record(bt_recorder *recorder, const bt_metrics *metrics)
{
    const bt_recorder_settings *settings = &recorder->settings;
    bt_error err = {0};
    if (bt_run_folder_record(settings->folder, metrics, &err) != BT_OK) {
        keep_failure(recorder, &recorder->lost_line, &err);
        return false;
    }
    if (bt_run_folder_check_in_place(settings->folder, &err) != BT_OK)
        keep_failure(recorder, &recorder->lost_folder, &err);
    settings->on_recorded(settings->context, metrics);
    return true;
}

static void *write_behind(void *argument)
{
    bt_recorder *recorder = argument;
    pthread_setname_np(pthread_self(), "bt-record");
    pthread_mutex_lock(&recorder->mutex);
    for (bool is_writable = true; recorder->first || !recorder->is_stopping;) {
        record *r = recorder->first;
        if (!r) {
            pthread_cond_wait(&recorder->changed, &recorder->mutex);
            continue;
        }
        pthread_mutex_unlock(&recorder->mutex);
        is_writable = is_writable && write_record(recorder, &r->metrics);
        pthread_mutex_lock(&recorder->mutex);
        recorder->first = r->next;
        recorder->steps--;
        recorder->bytes -= r->bytes;
        free_record(r);
        pthread_cond_signal(&recorder->changed);
    }
    pthread_mutex_unlock(&recorder->mutex);
    return NULL;
}

bt_status bt_recorder_start(bt_recorder_settings settings, bt_recorder **out, bt_error *err)
{
    bt_recorder *recorder = *out = malloc(sizeof *recorder);
    if (!recorder)
        return BT_OUT_OF_MEMORY(err);
    *recorder = (bt_recorder){settings, .mutex = PTHREAD_MUTEX_INITIALIZER,
                              .changed = PTHREAD_COND_INITIALIZER};
    if (!bt_thread_start(&recorder->thread, write_behind, recorder))
        return BT_FAIL(err, BT_FAILED, "cannot start a thread: raise the limit on processes");
    return BT_OK;
}

void bt_recorder_stop(bt_recorder *recorder)
{
    if (!recorder)
        return;
    pthread_mutex_lock(&recorder->mutex);
    recorder->is_stopping = true;
    pthread_cond_signal(&recorder->changed);
    pthread_mutex_unlock(&recorder->mutex);
    bt_thread_join(&recorder->thread);
    free(recorder);
}

void bt_recorder_add(bt_recorder *recorder, const bt_metrics *metrics)
{
    if (!recorder)
        return;
    record *r = copy_record(metrics, recorder->settings.ranks);
    pthread_mutex_lock(&recorder->mutex);
    while (recorder->steps == BT_RECORDER_STEPS_MAX || recorder->bytes >= BT_RECORDER_BYTES_MAX) {
        bt_activity_note(writing);
        pthread_cond_wait(&recorder->changed, &recorder->mutex);
    }
    if (r && recorder->lost_line.status == BT_OK) {
        *(recorder->first ? &recorder->last->next : &recorder->first) = r;
        recorder->last = r;
        recorder->steps++;
        recorder->bytes += r->bytes;
        pthread_cond_signal(&recorder->changed);
    } else if (r) {
        free_record(r);
    } else if (recorder->lost_line.status == BT_OK) {
        (void)BT_OUT_OF_MEMORY(&recorder->lost_line);
    }
    pthread_mutex_unlock(&recorder->mutex);
}

static bt_status pass_on(const bt_error *failure, bt_error *err)
{
    return failure->status == BT_OK ? BT_OK : (*err = *failure).status;
}

bt_status bt_recorder_check(bt_recorder *recorder, bt_error *err)
{
    if (!recorder)
        return BT_OK;
    pthread_mutex_lock(&recorder->mutex);
    const bt_status status = pass_on(
        recorder->lost_line.status == BT_OK ? &recorder->lost_folder : &recorder->lost_line, err);
    pthread_mutex_unlock(&recorder->mutex);
    return status;
}

bt_status bt_recorder_flush(bt_recorder *recorder, bt_error *err)
{
    if (!recorder)
        return BT_OK;
    pthread_mutex_lock(&recorder->mutex);
    while (recorder->first) {
        bt_activity_note(writing);
        pthread_cond_wait(&recorder->changed, &recorder->mutex);
    }
    const bt_status status = pass_on(&recorder->lost_line, err);
    pthread_mutex_unlock(&recorder->mutex);
    return status;
}
