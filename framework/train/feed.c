#include "train/feed.h"

#include <stdlib.h>
#include <string.h>

#include "base/activity.h"
#include "train/plan.h"

typedef bt_status sample_reader(const bt_dataset *dataset, int64_t sample, bt_sequence out,
                                bt_error *err);

static int64_t padded_rows(const bt_feed *feed)
{
    return feed->micro_batches * feed->micro_batch;
}

bt_status bt_feed_init(bt_feed *feed, const bt_spec *spec, const bt_mesh *mesh, bt_device *device,
                       bt_error *err)
{
    int64_t share = bt_rows_per_rank(spec, mesh);
    feed->first_row = BT_MIN(share * bt_mesh_index(mesh, BT_AXIS_DATA), spec->train.batch);
    feed->rows = BT_MIN(share, spec->train.batch - feed->first_row);
    feed->sequence = spec->data.sequence;
    feed->columns = feed->sequence / mesh->sizes[BT_AXIS_CONTEXT];
    feed->first_column = feed->columns * bt_mesh_index(mesh, BT_AXIS_CONTEXT);
    feed->micro_batch = spec->train.micro_batch;
    feed->micro_batches = bt_ceil_div(share, feed->micro_batch);

    size_t rows = (size_t)padded_rows(feed), row_bytes = (size_t)feed->columns * sizeof(int32_t);
    feed->sample = calloc(3 * (size_t)feed->sequence, sizeof *feed->sample);
    feed->host_tokens = calloc(rows, row_bytes);
    feed->host_targets = calloc(rows, row_bytes);
    feed->host_positions = calloc(rows, row_bytes);
    feed->host_keys = calloc(rows, sizeof *feed->host_keys);
    if (!feed->sample || !feed->host_tokens || !feed->host_targets || !feed->host_positions ||
        !feed->host_keys)
        return BT_FAIL(err, BT_NO_MEMORY, "a batch does not fit in host memory: lower train.batch");

    bt_type ids = {BT_I32, bt_token_shape(feed->micro_batch, feed->columns)};
    bt_type keys = {BT_I64, BT_DIMS(ids.shape.dims[0])};
    BT_TRY(err, bt_tensor_create(device, ids, &feed->tokens, err));
    BT_TRY(err, bt_tensor_create(device, ids, &feed->positions, err));
    BT_TRY(err, bt_tensor_create(device, ids, &feed->targets, err));
    BT_TRY(err, bt_tensor_create(device, keys, &feed->sample_keys, err));

    for (int64_t i = 0; i < padded_rows(feed) * feed->columns; i++)
        feed->host_positions[i] = (int32_t)(feed->first_column + i % feed->columns);
    return bt_tensor_write(&feed->positions, feed->host_positions, err);
}

void bt_feed_release(bt_feed *feed)
{
    bt_tensor_release(&feed->tokens);
    bt_tensor_release(&feed->positions);
    bt_tensor_release(&feed->targets);
    bt_tensor_release(&feed->sample_keys);
    free(feed->sample);
    free(feed->host_tokens);
    free(feed->host_targets);
    free(feed->host_positions);
    free(feed->host_keys);
    *feed = (bt_feed){0};
}

bt_status bt_feed_bind(const bt_feed *feed, bt_executable *executable, bt_error *err)
{
    BT_TRY(err, bt_executable_bind(executable, "tokens", BT_PORT_DATA, &feed->tokens, err));
    BT_TRY(err, bt_executable_bind(executable, "positions", BT_PORT_DATA, &feed->positions, err));
    BT_TRY(err, bt_executable_bind(executable, "targets", BT_PORT_DATA, &feed->targets, err));
    return bt_executable_bind(executable, "sample_keys", BT_PORT_DATA, &feed->sample_keys, err);
}

static bt_status read_rows(bt_feed *feed, sample_reader *read, const bt_dataset *dataset,
                           int64_t first, int64_t end, bt_error *err)
{
    bt_activity_note(BT_ACTIVITY_READING);
    int64_t filled = 0, counted = 0;
    first += feed->first_row;
    feed->packed = bt_dataset_is_packed(dataset);
    bt_sequence sample = {feed->sample, feed->sample + feed->sequence,
                          feed->sample + 2 * feed->sequence};
    size_t row_bytes = (size_t)feed->columns * sizeof *feed->sample;
    for (int64_t row = 0; row < feed->rows && first + row < end; row++, filled += feed->columns) {
        BT_TRY(err, read(dataset, first + row, sample, err));
        memcpy(feed->host_tokens + filled, sample.inputs + feed->first_column, row_bytes);
        memcpy(feed->host_targets + filled, sample.targets + feed->first_column, row_bytes);
        memcpy(feed->host_positions + filled, sample.positions + feed->first_column, row_bytes);
    }
    for (int64_t i = 0; i < filled; i++)
        counted += feed->host_targets[i] != BT_NO_TARGET;
    for (int64_t i = filled; i < padded_rows(feed) * feed->columns; i++) {
        feed->host_tokens[i] = 0;
        feed->host_targets[i] = BT_NO_TARGET;
    }
    feed->counted = counted;
    return BT_OK;
}

bt_status bt_feed_read_train(bt_feed *feed, const bt_dataset *dataset, int64_t first,
                             uint64_t dropout_key, bt_error *err)
{
    for (int64_t row = 0; row < feed->rows; row++)
        feed->host_keys[row] =
            bt_random_key(dropout_key, (uint64_t)(first + feed->first_row + row));
    return read_rows(feed, bt_dataset_read_train, dataset, first, INT64_MAX, err);
}

bt_status bt_feed_read_validation(bt_feed *feed, const bt_dataset *dataset, int64_t first,
                                  int64_t end, bt_error *err)
{
    return read_rows(feed, bt_dataset_read_validation, dataset, first, end, err);
}

bt_status bt_feed_upload(const bt_feed *feed, int64_t micro_batch, bt_error *err)
{
    int64_t row = micro_batch * feed->micro_batch;
    BT_TRY(err, bt_tensor_write(&feed->tokens, feed->host_tokens + row * feed->columns, err));
    BT_TRY(err, bt_tensor_write(&feed->targets, feed->host_targets + row * feed->columns, err));
    if (feed->packed)
        BT_TRY(err,
               bt_tensor_write(&feed->positions, feed->host_positions + row * feed->columns, err));
    return bt_tensor_write(&feed->sample_keys, feed->host_keys + row, err);
}
