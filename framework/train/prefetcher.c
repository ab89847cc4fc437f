#include "train/prefetcher.h"

#include <stdlib.h>
#include <string.h>

#include "base/activity.h"
#include "base/thread.h"

typedef struct {
    double counts[BT_PER_SAMPLE + 1];
} slot_counts;

struct bt_prefetcher {
    bt_prefetch_range range;
    bt_batch_loader shape; /* a copy of the loader, of which only `sample` is owned */
    int64_t depth;
    char *ring; /* `depth` batches */
    slot_counts *counts;
    bt_thread thread;

    pthread_mutex_t mutex; /* guards the rest; only the main thread changes `taken` */
    pthread_cond_t changed;
    int64_t read, taken;
    bool is_stopping, data_has_changed;
    bt_error failure; /* which has ended the thread, at batch `read` */
};

static char *slot_of(const bt_prefetcher *p, int64_t batch)
{
    return p->ring + (size_t)(batch % p->depth) * p->shape.host_bytes;
}

static int64_t first_sample_of(const bt_prefetcher *p, int64_t batch)
{
    return p->range.first_sample + batch * p->range.batch;
}

static bt_status read_batch(bt_prefetcher *p, int64_t batch, bool *data_has_changed, bt_error *err)
{
    bt_batch_loader *view = &p->shape;
    bt_batch_loader_place(view, slot_of(p, batch));
    const bt_status read = bt_batch_loader_read_train(
        view, p->range.dataset, first_sample_of(p, batch), p->range.dropout_key, err);
    memcpy(p->counts[batch % p->depth].counts, view->counts, sizeof view->counts);
    *data_has_changed = bt_dataset_check_unchanged(p->range.dataset, read != BT_OK, err) != BT_OK;
    return *data_has_changed ? err->status : read;
}

static void *read_ahead(void *argument)
{
    bt_prefetcher *p = argument;
    pthread_setname_np(pthread_self(), "bt-prefetch");
    pthread_mutex_lock(&p->mutex);
    while (!p->is_stopping && p->read < p->range.batches && p->failure.status == BT_OK) {
        const int64_t batch = p->read;
        if (batch - p->taken == p->depth) {
            pthread_cond_wait(&p->changed, &p->mutex);
            continue;
        }
        pthread_mutex_unlock(&p->mutex);
        bt_error err = {0};
        bool data_has_changed;
        const bt_status status = read_batch(p, batch, &data_has_changed, &err);
        pthread_mutex_lock(&p->mutex);
        p->data_has_changed = data_has_changed;
        if (status == BT_OK)
            p->read++;
        else
            p->failure = err;
        pthread_cond_signal(&p->changed);
    }
    pthread_mutex_unlock(&p->mutex);
    return NULL;
}

bt_status bt_prefetcher_start(const bt_batch_loader *loader, bt_prefetch_range range,
                              bt_prefetcher **out, bt_error *err)
{
    bt_prefetcher *p = *out = malloc(sizeof *p);
    if (!p)
        return BT_OUT_OF_MEMORY(err);
    const int64_t fitting = BT_MAX((int64_t)(BT_PREFETCH_BYTES_MAX / loader->host_bytes), 2);
    *p = (bt_prefetcher){range, *loader,
                         BT_MIN(BT_MIN(fitting, BT_PREFETCH_BATCHES_MAX), range.batches),
                         .mutex = PTHREAD_MUTEX_INITIALIZER, .changed = PTHREAD_COND_INITIALIZER};
    p->shape.sample = calloc(3 * (size_t)loader->sequence, sizeof *loader->sample);
    p->ring = calloc((size_t)p->depth, loader->host_bytes);
    p->counts = calloc((size_t)p->depth, sizeof *p->counts);
    if (!p->shape.sample || !p->ring || !p->counts)
        return BT_FAIL(err, BT_NO_MEMORY, "a batch does not fit in host memory: lower train.batch");
    if (!bt_thread_start(&p->thread, read_ahead, p))
        return BT_FAIL(err, BT_FAILED, "cannot start a thread: raise the limit on processes");
    return BT_OK;
}

void bt_prefetcher_stop(bt_prefetcher *prefetcher)
{
    bt_prefetcher *p = prefetcher;
    if (!p)
        return;
    pthread_mutex_lock(&p->mutex);
    p->is_stopping = true;
    pthread_cond_signal(&p->changed);
    pthread_mutex_unlock(&p->mutex);
    bt_thread_join(&p->thread);
    free(p->shape.sample);
    free(p->ring);
    free(p->counts);
    free(p);
}

bool bt_prefetcher_is_at(const bt_prefetcher *prefetcher, int64_t sample)
{
    const bt_prefetcher *p = prefetcher;
    return p && p->thread.joinable && p->taken < p->range.batches &&
           first_sample_of(p, p->taken) == sample;
}

bt_status bt_prefetcher_await(bt_prefetcher *prefetcher, bt_normalizer normalizer, double *count,
                              bt_error *err)
{
    bt_prefetcher *p = prefetcher;
    bt_activity_note(BT_ACTIVITY_READING);
    pthread_mutex_lock(&p->mutex);
    while (p->read == p->taken && p->failure.status == BT_OK)
        pthread_cond_wait(&p->changed, &p->mutex);
    const bool has_batch = p->read > p->taken && !p->data_has_changed;
    if (has_batch)
        *count = p->counts[p->taken % p->depth].counts[normalizer];
    else
        *err = p->failure;
    pthread_mutex_unlock(&p->mutex);
    return has_batch ? BT_OK : err->status;
}

bt_status bt_prefetcher_take(bt_prefetcher *prefetcher, bt_batch_loader *loader, bt_error *err)
{
    bt_prefetcher *p = prefetcher;
    memcpy(loader->host, slot_of(p, p->taken), loader->host_bytes);
    memcpy(loader->counts, p->counts[p->taken % p->depth].counts, sizeof loader->counts);
    pthread_mutex_lock(&p->mutex);
    p->taken++;
    pthread_cond_signal(&p->changed);
    pthread_mutex_unlock(&p->mutex);
    return bt_batch_loader_upload_constants(loader, p->range.dataset, err);
}
