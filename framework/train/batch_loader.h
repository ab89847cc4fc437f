/* One rank's share of a batch, handed to the device a micro-batch at a time. Where the batch does
 * not divide, rows with no targets fill it up: they change neither loss nor gradients. */
#ifndef BT_TRAIN_BATCH_LOADER_H
#define BT_TRAIN_BATCH_LOADER_H

#include "data/dataset.h"
#include "runtime/executable.h"
#include "spec/spec.h"

typedef struct {
    int64_t first_row, rows;       /* of the batch */
    int64_t first_column, columns; /* of each sequence */
    int64_t sequence, micro_batch, micro_batches;
    int32_t *sample; /* one whole sequence's inputs, then its targets and positions */
    int32_t *host_tokens, *host_targets, *host_positions;
    uint64_t *host_keys;
    double counted; /* targets in the rows last read, each by the weight of its class */
    bool packed;    /* so positions differ between them */
    bt_tensor tokens, positions, targets, sample_keys;

    /* A table has these in the place of tokens and positions. */
    float *host_features;
    bt_tensor features, class_weights;
    bool has_class_weights;
} bt_batch_loader;

/* The feed starts as {0}, and the caller releases it either way. */
bt_status bt_batch_loader_init(bt_batch_loader *feed, const bt_spec *spec, const bt_mesh *mesh,
                               bt_device *device, bt_error *err);
void bt_batch_loader_release(bt_batch_loader *feed);
bt_status bt_batch_loader_bind(const bt_batch_loader *feed, bt_executable *executable,
                               bt_error *err);

/* Each reads this rank's part of the batch that starts at sample `first`. */
bt_status bt_batch_loader_read_train(bt_batch_loader *feed, const bt_dataset *dataset,
                                     int64_t first, uint64_t dropout_key, bt_error *err);
bt_status bt_batch_loader_read_validation(bt_batch_loader *feed, const bt_dataset *dataset,
                                          int64_t first, int64_t end, bt_error *err);

bt_status bt_batch_loader_upload(const bt_batch_loader *feed, int64_t micro_batch, bt_error *err);

#endif
