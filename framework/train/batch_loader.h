/* The batch loader: one rank's part of a batch, uploaded a micro-batch at a time, as inputs that
 * programs bind by name. Where the batch does not divide, rows whose labels are all masked pad it:
 * they change neither loss nor gradients. */
#ifndef BT_TRAIN_BATCH_LOADER_H
#define BT_TRAIN_BATCH_LOADER_H

#include "data/dataset.h"
#include "kernels/decoding.h"
#include "runtime/executable.h"
#include "state/model.h"

typedef struct {
    const char *name;
    bt_tensor tensor; /* of one micro-batch */
    char *host;       /* of all of them */
    bool is_constant; /* it is on the device already, and the same for every micro-batch */
} bt_loaded_input;

typedef struct {
    bt_data_kind reads;
    int64_t first_row, rows;       /* of the batch; prompts, where each has several rows */
    int64_t first_column, columns; /* of each sequence */
    int64_t sequence, micro_batch, micro_batches;
    int64_t first_micro_batch; /* those before it are empty, and are not run */
    int32_t *sample;           /* one whole sequence's tokens, then its labels and positions */
    bt_loaded_input inputs[BT_BATCH_COLUMNS + 1]; /* the last has the keys that seed dropout */
    bt_loaded_input document_lengths;             /* uploaded only if a program reads them */
    bool reads_lengths;
    char *host; /* the one block in which every input's `host` lies */
    size_t host_bytes;
    double counts[BT_PER_SAMPLE + 1]; /* this rank's part of each normalizer, in the last batch */
} bt_batch_loader;

/* The sequences of a step that fall to each data rank. The last ones may have fewer. */
int64_t bt_rows_per_rank(const bt_spec *spec, const bt_mesh *mesh);

/* It starts as {0}, and the caller releases it either way. */
bt_status bt_batch_loader_init(bt_batch_loader *loader, const bt_spec *spec, const bt_mesh *mesh,
                               bt_device *device, bt_error *err);
void bt_batch_loader_release(bt_batch_loader *loader);
bt_status bt_batch_loader_bind(bt_batch_loader *loader, bt_executable *executable, bt_error *err);

/* Lays the batch out in another block of `host_bytes`, as the prefetcher's copy of a loader does.
 */
void bt_batch_loader_place(bt_batch_loader *loader, char *host);

/* Each reads this rank's part of the batch that starts at sample `first`. They touch only host
 * memory. */
bt_status bt_batch_loader_read_train(bt_batch_loader *loader, const bt_dataset *dataset,
                                     int64_t first, uint64_t dropout_key, bt_error *err);
bt_status bt_batch_loader_read_validation(bt_batch_loader *loader, const bt_dataset *dataset,
                                          int64_t first, int64_t end, bt_error *err);

/* Follows a read: uploads, once, the inputs that are the same in all of the dataset's batches. */
bt_status bt_batch_loader_upload_constants(bt_batch_loader *loader, const bt_dataset *dataset,
                                           bt_error *err);

/* A prompt and its completion. */
typedef struct {
    const int32_t *tokens;
    int64_t length, prompt_length;
    const bt_sample_result *scores; /* of the completion's tokens */
    float advantage;
} bt_sampled_sequence;

/* In place of reading: packs them into the last rows, and sets `first_micro_batch` by this rank's.
 */
bt_status bt_batch_loader_pack(bt_batch_loader *loader, const bt_sampled_sequence *sequences,
                               int64_t count, bt_error *err);

/* For such rows: the keys that seed dropout in the batch that starts at sample `first`. */
void bt_batch_loader_seed_rows(bt_batch_loader *loader, int64_t first, uint64_t dropout_key);

bt_status bt_batch_loader_upload(const bt_batch_loader *loader, int64_t micro_batch, bt_error *err);

#endif
