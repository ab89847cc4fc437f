#include "train/batch_loader.h"

#include <stdlib.h>
#include <string.h>

#include "kernels/random.h"
#include "ops/ops.h"
#include "state/library.h"

/* In the order of bt_batch_columns(). */
enum { TOKENS, FEATURES = TOKENS, LABELS, POSITIONS, CLASS_WEIGHTS = POSITIONS, SIDES };
enum { ADVANTAGES = POSITIONS + 1, SAMPLER_LOG_PROBS };
enum { SAMPLE_KEYS = BT_BATCH_COLUMNS };

int64_t bt_rows_per_rank(const bt_spec *spec, const bt_mesh *mesh)
{
    return bt_ceil_div(spec->train.batch, mesh->sizes[BT_AXIS_DATA]) *
           bt_sample_shape_of(spec).rows;
}

static int64_t padded_rows(const bt_batch_loader *loader)
{
    return loader->micro_batches * loader->micro_batch;
}

static size_t host_bytes_of(const bt_batch_loader *loader, const bt_loaded_input *input)
{
    const int64_t bytes = (int64_t)bt_type_bytes(&input->tensor.type) * loader->micro_batches;
    return input->name ? (size_t)bt_round_up(bytes, sizeof(uint64_t)) : 0;
}

static bt_status open_input(bt_batch_loader *loader, bt_loaded_input *input, bt_batch_column column,
                            bt_device *device, bt_error *err)
{
    if (!(input->name = column.name))
        return BT_OK;
    BT_TRY(err, bt_tensor_create(device, column.type, &input->tensor, err));
    loader->host_bytes += host_bytes_of(loader, input);
    return BT_OK;
}

void bt_batch_loader_place(bt_batch_loader *loader, char *host)
{
    loader->host = host;
    for (int i = 0; i <= SAMPLE_KEYS; i++) {
        loader->inputs[i].host = host;
        host += host_bytes_of(loader, &loader->inputs[i]);
    }
    loader->document_lengths.host = host;
}

bt_status bt_batch_loader_init(bt_batch_loader *loader, const bt_spec *spec, const bt_mesh *mesh,
                               bt_device *device, bt_error *err)
{
    int64_t rows = bt_rows_per_rank(spec, mesh);
    int64_t samples = rows / bt_sample_shape_of(spec).rows;
    loader->first_row = BT_MIN(samples * bt_mesh_index(mesh, BT_AXIS_DATA), spec->train.batch);
    loader->rows = BT_MIN(samples, spec->train.batch - loader->first_row);
    loader->sequence = bt_sample_shape_of(spec).length;
    loader->columns = loader->sequence / mesh->sizes[BT_AXIS_CONTEXT];
    loader->first_column = loader->columns * bt_mesh_index(mesh, BT_AXIS_CONTEXT);
    loader->micro_batch = spec->train.micro_batch;
    loader->micro_batches = bt_ceil_div(rows, loader->micro_batch);
    if (!(loader->sample = calloc(3 * (size_t)loader->sequence, sizeof *loader->sample)))
        return BT_OUT_OF_MEMORY(err);

    const bt_shape tokens = bt_token_shape(loader->micro_batch, loader->columns);
    bt_batch_column columns[SAMPLE_KEYS + 1] = {
        [SAMPLE_KEYS] = {"sample_keys", {BT_I64, BT_DIMS(tokens.dims[0])}, false}};
    bt_batch_columns(&spec->model, loader->reads = bt_objective_reads(spec), tokens, columns);
    for (int i = 0; i <= SAMPLE_KEYS; i++)
        BT_TRY(err, open_input(loader, &loader->inputs[i], columns[i], device, err));
    const bt_batch_column lengths = {.name = BT_DOCUMENT_LENGTHS, .type = {BT_I32, tokens}};
    BT_TRY(err, open_input(loader, &loader->document_lengths, lengths, device, err));
    char *host = calloc(1, loader->host_bytes);
    if (!host)
        return BT_FAIL(err, BT_NO_MEMORY, "a batch does not fit in host memory: lower train.batch");
    bt_batch_loader_place(loader, host);
    return BT_OK;
}

void bt_batch_loader_release(bt_batch_loader *loader)
{
    for (int i = 0; i <= SAMPLE_KEYS; i++)
        bt_tensor_release(&loader->inputs[i].tensor);
    bt_tensor_release(&loader->document_lengths.tensor);
    free(loader->host);
    free(loader->sample);
    *loader = (bt_batch_loader){0};
}

bt_status bt_batch_loader_bind(bt_batch_loader *loader, bt_executable *executable, bt_error *err)
{
    for (const bt_loaded_input *input = loader->inputs; input <= loader->inputs + SAMPLE_KEYS;
         input++)
        if (input->name)
            BT_TRY(err,
                   bt_executable_bind(executable, input->name, BT_IO_DATA, &input->tensor, err));
    const bt_graph *graph = bt_executable_program(executable)->graph;
    loader->reads_lengths |= bt_graph_io_find(graph, BT_DOCUMENT_LENGTHS, BT_IO_DATA) != NULL;
    return bt_executable_bind(executable, BT_DOCUMENT_LENGTHS, BT_IO_DATA,
                              &loader->document_lengths.tensor, err);
}

static void *row_of(const bt_batch_loader *loader, int index, int64_t row)
{
    const bt_loaded_input *input = &loader->inputs[index];
    return input->host +
           (size_t)row * (bt_type_bytes(&input->tensor.type) / (size_t)loader->micro_batch);
}

static bt_status make_constant(bt_loaded_input *input, const void *host, bt_error *err)
{
    if (!input->is_constant)
        BT_TRY(err, bt_tensor_write(&input->tensor, host, err));
    input->is_constant = true;
    return BT_OK;
}

static int32_t *lengths_of(const bt_batch_loader *loader, int64_t row)
{
    return (int32_t *)loader->document_lengths.host + row * loader->columns;
}

/* Packing keeps no document without an unmasked label, so such a run of positions is padding. In a
 * stream of tokens, every masked label is. `sample` is NULL for a row that only pads the batch. */
static void measure_documents(const bt_batch_loader *loader, const bt_sequence *sample, bool packed,
                              int32_t *lengths)
{
    memset(lengths, 0, (size_t)loader->columns * sizeof *lengths);
    for (int64_t end = sample ? loader->sequence : 0, start; end > 0; end = start) {
        start = end - 1 - sample->positions[end - 1];
        int64_t last = end;
        while (last > start && sample->targets[last - 1] == BT_NO_TARGET)
            last--;
        last = packed && last > start ? end : last;
        for (int64_t i = BT_MAX(start, loader->first_column);
             i < BT_MIN(last, loader->first_column + loader->columns); i++)
            lengths[i - loader->first_column] = (int32_t)(last - start);
    }
}

static bt_status read_text(bt_batch_loader *loader, const bt_dataset *dataset, bool training,
                           int64_t first, int64_t end, bt_error *err)
{
    const bt_sequence sample = {loader->sample, loader->sample + loader->sequence,
                                .positions = loader->sample + 2 * loader->sequence};
    const int64_t rows = BT_MAX(BT_MIN(loader->rows, end - first), 0),
                  skipped = loader->first_column;
    const int64_t side = loader->sequence / (loader->reads == BT_READS_PAIRS ? 2 : 1);
    int64_t unmasked = 0;
    for (int64_t row = 0; row < padded_rows(loader); row++) {
        int32_t *tokens = row_of(loader, TOKENS, row), *labels = row_of(loader, LABELS, row);
        int32_t *positions = row_of(loader, POSITIONS, row);
        if (row < rows)
            BT_TRY(err, (training ? bt_dataset_read_train
                                  : bt_dataset_read_validation)(dataset, first + row, sample, err));
        for (int64_t i = 0; i < loader->columns; i++) {
            tokens[i] = row < rows ? sample.inputs[skipped + i] : 0;
            labels[i] = row < rows ? sample.targets[skipped + i] : BT_NO_TARGET;
            positions[i] =
                row < rows ? sample.positions[skipped + i] : (int32_t)((skipped + i) % side);
            unmasked += labels[i] != BT_NO_TARGET;
        }
        if (loader->reads_lengths)
            measure_documents(loader, row < rows ? &sample : NULL, bt_dataset_is_packed(dataset),
                              lengths_of(loader, row));
        for (int64_t i = 0; loader->reads == BT_READS_PAIRS && i < loader->columns; i++)
            ((float *)row_of(loader, SIDES, row))[i] = skipped + i < side ? 1 : -1;
    }
    loader->counts[BT_PER_LABEL] = (double)unmasked;
    loader->counts[BT_PER_SAMPLE] = skipped == 0 ? (double)rows : 0;
    return BT_OK;
}

/* The padding is real rows with a masked label, since batch norm sees it. */
static void read_table(bt_batch_loader *loader, const bt_row_table *table, bool training,
                       int64_t first, int64_t end)
{
    loader->counts[BT_PER_LABEL] = loader->counts[BT_PER_SAMPLE] = 0;
    for (int64_t row = 0, sample = first; row < padded_rows(loader); row++, sample++) {
        int64_t source =
            training ? bt_row_table_sample(table, sample) : table->train_rows + sample % end;
        int32_t class = bt_row_table_get(table, source, row_of(loader, FEATURES, row));
        bool counts = row < loader->rows && sample < end;
        *(int32_t *)row_of(loader, LABELS, row) = counts ? class : BT_NO_TARGET;
        loader->counts[BT_PER_LABEL] += counts ? table->class_weights[class] : 0;
        loader->counts[BT_PER_SAMPLE] += counts;
    }
}

static bt_status read_rows(bt_batch_loader *loader, const bt_dataset *dataset, bool training,
                           int64_t first, int64_t end, bt_error *err)
{
    const bt_row_table *table = bt_dataset_table(dataset);
    first += loader->first_row;
    if (!table)
        return read_text(loader, dataset, training, first, end, err);
    read_table(loader, table, training, first, end);
    return BT_OK;
}

bt_status bt_batch_loader_upload_constants(bt_batch_loader *loader, const bt_dataset *dataset,
                                           bt_error *err)
{
    const bt_row_table *table = bt_dataset_table(dataset);
    if (table)
        return make_constant(&loader->inputs[CLASS_WEIGHTS], table->class_weights, err);
    bt_loaded_input *positions = &loader->inputs[POSITIONS];
    return bt_dataset_is_packed(dataset) ? BT_OK : make_constant(positions, positions->host, err);
}

bt_status bt_batch_loader_read_train(bt_batch_loader *loader, const bt_dataset *dataset,
                                     int64_t first, uint64_t dropout_key, bt_error *err)
{
    for (int64_t row = 0; row < loader->rows; row++)
        *(uint64_t *)row_of(loader, SAMPLE_KEYS, row) =
            bt_random_key(dropout_key, (uint64_t)(first + loader->first_row + row));
    return read_rows(loader, dataset, true, first, INT64_MAX, err);
}

bt_status bt_batch_loader_read_validation(bt_batch_loader *loader, const bt_dataset *dataset,
                                          int64_t first, int64_t end, bt_error *err)
{
    return read_rows(loader, dataset, false, first, end, err);
}

/* Writes a document from column `first` on. Without a sequence, it pads the rest of the row. */
static void place_sequence(const bt_batch_loader *loader, int64_t row, int64_t first,
                           const bt_sampled_sequence *sequence)
{
    const int64_t inputs = sequence ? sequence->length - 1 : loader->columns - first;
    for (int64_t i = 0, column = first; i < inputs; i++, column++) {
        const int64_t sampled = sequence ? i + 1 - sequence->prompt_length : -1;
        ((int32_t *)row_of(loader, TOKENS, row))[column] = sequence ? sequence->tokens[i] : 0;
        ((int32_t *)row_of(loader, POSITIONS, row))[column] = (int32_t)i;
        ((int32_t *)row_of(loader, LABELS, row))[column] =
            sampled < 0 ? BT_NO_TARGET : sequence->tokens[i + 1];
        ((float *)row_of(loader, ADVANTAGES, row))[column] = sampled < 0 ? 0 : sequence->advantage;
        ((float *)row_of(loader, SAMPLER_LOG_PROBS, row))[column] =
            sampled < 0 ? 0 : sequence->scores[sampled].chosen.log_probability;
        lengths_of(loader, row)[column] = sequence ? (int32_t)inputs : 0;
    }
}

/* First fit, from the last row. */
bt_status bt_batch_loader_pack(bt_batch_loader *loader, const bt_sampled_sequence *sequences,
                               int64_t count, bt_error *err)
{
    int64_t *filled = calloc((size_t)padded_rows(loader), sizeof *filled);
    int64_t first_row = padded_rows(loader) - 1;
    if (!filled)
        return BT_OUT_OF_MEMORY(err);
    loader->counts[BT_PER_LABEL] = 0;
    loader->counts[BT_PER_SAMPLE] = (double)count;
    for (const bt_sampled_sequence *each = sequences; each < sequences + count; each++) {
        int64_t row = padded_rows(loader) - 1;
        while (filled[row] + each->length - 1 > loader->columns)
            row--;
        place_sequence(loader, row, filled[row], each);
        filled[row] += each->length - 1;
        first_row = BT_MIN(first_row, row);
        loader->counts[BT_PER_LABEL] += (double)(each->length - each->prompt_length);
    }
    for (int64_t row = 0; row < padded_rows(loader); row++)
        place_sequence(loader, row, filled[row], NULL);
    free(filled);
    loader->first_micro_batch = first_row / loader->micro_batch;
    return BT_OK;
}

void bt_batch_loader_seed_rows(bt_batch_loader *loader, int64_t first, uint64_t dropout_key)
{
    const uint64_t key = bt_random_key(dropout_key, (uint64_t)(first + loader->first_row));
    for (int64_t row = 0; row < padded_rows(loader); row++)
        *(uint64_t *)row_of(loader, SAMPLE_KEYS, row) = bt_random_key(key, (uint64_t)row);
}

bt_status bt_batch_loader_upload(const bt_batch_loader *loader, int64_t micro_batch, bt_error *err)
{
    for (int i = 0; i <= SAMPLE_KEYS; i++)
        if (loader->inputs[i].name && !loader->inputs[i].is_constant)
            BT_TRY(err, bt_tensor_write(&loader->inputs[i].tensor,
                                        row_of(loader, i, micro_batch * loader->micro_batch), err));
    if (!loader->reads_lengths)
        return BT_OK;
    return bt_tensor_write(&loader->document_lengths.tensor,
                           lengths_of(loader, micro_batch * loader->micro_batch), err);
}
