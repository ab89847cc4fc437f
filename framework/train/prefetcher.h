/* The prefetcher: a thread that reads a rank's training batches ahead of their steps, and checks
 * that the data files have not changed, so that a step does not wait for storage. */
#ifndef BT_TRAIN_PREFETCHER_H
#define BT_TRAIN_PREFETCHER_H

#include "train/batch_loader.h"

/* It holds as many batches as these allow, but at least two. */
enum { BT_PREFETCH_BATCHES_MAX = 1024, BT_PREFETCH_BYTES_MAX = 64 << 20 };

typedef struct {
    bt_dataset *dataset; /* borrowed; its mix must stay as it is until the last batch is taken */
    int64_t first_sample, batch, batches;
    uint64_t dropout_key;
} bt_prefetch_range;

typedef struct bt_prefetcher bt_prefetcher;

/* The loader's programs are bound. The caller stops the prefetcher either way. */
bt_status bt_prefetcher_start(const bt_batch_loader *loader, bt_prefetch_range range,
                              bt_prefetcher **out, bt_error *err);
void bt_prefetcher_stop(bt_prefetcher *prefetcher); /* accepts NULL */

/* Whether it has a batch left, which starts at that sample. Accepts NULL. */
bool bt_prefetcher_is_at(const bt_prefetcher *prefetcher, int64_t sample);

/* Waits for the next batch, and gives this rank's part of its normalizer. A bad sample is an error
 * only once its batch is the next, but a data file that has changed is one at once. */
bt_status bt_prefetcher_await(bt_prefetcher *prefetcher, bt_normalizer normalizer, double *count,
                              bt_error *err);

/* Moves the batch that has been awaited into the loader. */
bt_status bt_prefetcher_take(bt_prefetcher *prefetcher, bt_batch_loader *loader, bt_error *err);

#endif
