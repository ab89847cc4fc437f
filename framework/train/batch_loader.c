#include "train/batch_loader.h"

#include <stdlib.h>
#include <string.h>

#include "base/activity.h"
#include "train/plan.h"

typedef bt_status sample_reader(const bt_dataset *dataset, int64_t sample, bt_sequence out,
                                bt_error *err);

static int64_t padded_rows(const bt_batch_loader *feed)
{
    return feed->micro_batches * feed->micro_batch;
}

static bt_status init_table(bt_batch_loader *feed, const bt_spec_model *model, bt_device *device,
                            bt_error *err)
{
    bt_type rows = {BT_F32,
                    BT_DIMS({feed->micro_batch, BT_ROLE_BATCH}, {model->features, BT_ROLE_NONE})};
    bt_type classes = {BT_F32, BT_DIMS({model->classes, BT_ROLE_NONE})};
    if (!(feed->host_features = calloc((size_t)feed->micro_batches, bt_type_bytes(&rows))))
        return BT_OUT_OF_MEMORY(err);
    BT_TRY(err, bt_tensor_create(device, rows, &feed->features, err));
    return bt_tensor_create(device, classes, &feed->class_weights, err);
}

static float *features_of(const bt_batch_loader *feed, int64_t row)
{
    return feed->host_features + row * feed->features.type.shape.dims[1].size;
}

bt_status bt_batch_loader_init(bt_batch_loader *feed, const bt_spec *spec, const bt_mesh *mesh,
                               bt_device *device, bt_error *err)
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
    if (bt_spec_classifies(&spec->model))
        return init_table(feed, &spec->model, device, err);

    for (int64_t i = 0; i < padded_rows(feed) * feed->columns; i++)
        feed->host_positions[i] = (int32_t)(feed->first_column + i % feed->columns);
    return bt_tensor_write(&feed->positions, feed->host_positions, err);
}

void bt_batch_loader_release(bt_batch_loader *feed)
{
    bt_tensor_release(&feed->tokens);
    bt_tensor_release(&feed->positions);
    bt_tensor_release(&feed->targets);
    bt_tensor_release(&feed->sample_keys);
    bt_tensor_release(&feed->features);
    bt_tensor_release(&feed->class_weights);
    free(feed->host_features);
    free(feed->sample);
    free(feed->host_tokens);
    free(feed->host_targets);
    free(feed->host_positions);
    free(feed->host_keys);
    *feed = (bt_batch_loader){0};
}

bt_status bt_batch_loader_bind(const bt_batch_loader *feed, bt_executable *executable,
                               bt_error *err)
{
    BT_TRY(err, bt_executable_bind(executable, "tokens", BT_IO_DATA, &feed->tokens, err));
    BT_TRY(err, bt_executable_bind(executable, "positions", BT_IO_DATA, &feed->positions, err));
    BT_TRY(err, bt_executable_bind(executable, "targets", BT_IO_DATA, &feed->targets, err));
    BT_TRY(err, bt_executable_bind(executable, "features", BT_IO_DATA, &feed->features, err));
    BT_TRY(err,
           bt_executable_bind(executable, "class_weights", BT_IO_DATA, &feed->class_weights, err));
    return bt_executable_bind(executable, "sample_keys", BT_IO_DATA, &feed->sample_keys, err);
}

static bt_status read_rows(bt_batch_loader *feed, sample_reader *read, const bt_dataset *dataset,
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
    feed->counted = (double)counted;
    return BT_OK;
}

/* The padding is real rows with no target, since batch norm sees it. */
static bt_status read_table(bt_batch_loader *feed, const bt_row_table *table, bool training,
                            int64_t first, int64_t end, bt_error *err)
{
    feed->counted = 0;
    for (int64_t row = 0, sample = first + feed->first_row; row < padded_rows(feed);
         row++, sample++) {
        int64_t source =
            training ? bt_row_table_sample(table, sample) : table->train_rows + sample % end;
        int32_t class = bt_row_table_get(table, source, features_of(feed, row));
        bool counts = row < feed->rows && sample < end;
        feed->host_targets[row] = counts ? class : BT_NO_TARGET;
        feed->counted += counts ? table->class_weights[class] : 0;
    }
    if (feed->has_class_weights)
        return BT_OK;
    feed->has_class_weights = true;
    return bt_tensor_write(&feed->class_weights, table->class_weights, err);
}

bt_status bt_batch_loader_read_train(bt_batch_loader *feed, const bt_dataset *dataset,
                                     int64_t first, uint64_t dropout_key, bt_error *err)
{
    for (int64_t row = 0; row < feed->rows; row++)
        feed->host_keys[row] =
            bt_random_key(dropout_key, (uint64_t)(first + feed->first_row + row));
    if (feed->host_features)
        return read_table(feed, bt_dataset_table(dataset), true, first, INT64_MAX, err);
    return read_rows(feed, bt_dataset_read_train, dataset, first, INT64_MAX, err);
}

bt_status bt_batch_loader_read_validation(bt_batch_loader *feed, const bt_dataset *dataset,
                                          int64_t first, int64_t end, bt_error *err)
{
    if (feed->host_features)
        return read_table(feed, bt_dataset_table(dataset), false, first, end, err);
    return read_rows(feed, bt_dataset_read_validation, dataset, first, end, err);
}

bt_status bt_batch_loader_upload(const bt_batch_loader *feed, int64_t micro_batch, bt_error *err)
{
    int64_t row = micro_batch * feed->micro_batch;
    BT_TRY(err, feed->host_features
                    ? bt_tensor_write(&feed->features, features_of(feed, row), err)
                    : bt_tensor_write(&feed->tokens, feed->host_tokens + row * feed->columns, err));
    BT_TRY(err, bt_tensor_write(&feed->targets, feed->host_targets + row * feed->columns, err));
    if (feed->packed)
        BT_TRY(err,
               bt_tensor_write(&feed->positions, feed->host_positions + row * feed->columns, err));
    return bt_tensor_write(&feed->sample_keys, feed->host_keys + row, err);
}
