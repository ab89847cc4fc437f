#include "io/huggingface/gather.h"

#include <stdlib.h>
#include <string.h>

#include "state/model.h"

bt_status bt_gatherer_open(const bt_checkpoint *checkpoint, bt_gatherer *gatherer, bt_error *err)
{
    *gatherer = (bt_gatherer){.reader.checkpoint = checkpoint};
    return bt_trace_parameters(&checkpoint->spec->model, &gatherer->model, err);
}

void bt_gatherer_close(bt_gatherer *gatherer)
{
    bt_checkpoint_reader_close(&gatherer->reader);
    bt_graph_destroy(gatherer->model);
    free(gatherer->weights.items);
    free(gatherer->lora_a.items);
    free(gatherer->lora_b.items);
}

static const bt_graph_io *find_parameter(const bt_graph *model, const char *name)
{
    BT_EACH(io, model->ios)
        if (bt_graph_io_is_parameter(io) && strcmp(io->name.text, name) == 0)
            return io;
    return NULL;
}

static const bt_graph_io *find_adapter(const bt_graph *model, const char *weight, const char *word)
{
    const char *dot = strrchr(weight, '.');
    if (strcmp(dot, ".weight") != 0)
        return NULL;
    return find_parameter(model, bt_path_format("%.*s.%s", (int)(dot - weight), weight, word).text);
}

static bt_status read_rows(bt_gatherer *g, const bt_graph_io *io, int64_t first, int64_t rows,
                           int64_t columns, bt_floats *out, bt_error *err)
{
    bt_piece piece = {bt_shard_extent_whole(io->extent.whole), first * columns, rows * columns};
    if (!BT_RESERVE(*out, (size_t)piece.count))
        return BT_OUT_OF_MEMORY(err);
    return bt_checkpoint_read(&g->reader, io->name.text, &piece, out->items, err);
}

static void add_change(const bt_gatherer *g, int64_t row, int64_t rank, int64_t columns)
{
    float scale = (float)(g->reader.checkpoint->spec->model.lora_alpha / (double)rank);
    float *weights = g->weights.items + row * columns;
    for (int64_t k = 0; k < rank; k++) {
        const float factor = scale * g->lora_b.items[row * rank + k],
                    *a = g->lora_a.items + k * columns;
#pragma omp simd
        for (int64_t column = 0; column < columns; column++)
            weights[column] += factor * a[column];
    }
}

bt_status bt_gather_rows(bt_gatherer *gatherer, const char *parameter, const bt_hf_tensor *tensor,
                         int64_t first, int64_t rows, float *out, bt_error *err)
{
    bt_gatherer *g = gatherer;
    const bt_graph_io *io = find_parameter(g->model, parameter);
    const bt_graph_io *a = find_adapter(g->model, parameter, "lora_a");
    const bt_graph_io *b = find_adapter(g->model, parameter, "lora_b");
    int64_t columns = tensor->columns, rank = a ? a->extent.whole.dims[0].size : 0;
    if (!io) {
        memset(out, 0, rows * columns * sizeof *out);
        return BT_OK;
    }
    int64_t lowest = bt_hf_tensor_row(tensor, first);
    int64_t spanned = bt_hf_tensor_row(tensor, first + rows - 1) + 1 - lowest;
    BT_TRY(err, read_rows(g, io, lowest, spanned, columns, &g->weights, err));
    if (a) {
        BT_TRY(err, read_rows(g, a, 0, rank, columns, &g->lora_a, err));
        BT_TRY(err, read_rows(g, b, lowest, spanned, rank, &g->lora_b, err));
    }
    int64_t row_step = tensor->transposed ? 1 : columns,
            column_step = tensor->transposed ? rows : 1;
#pragma omp parallel for if (a)
    for (int64_t row = 0; row < rows; row++) {
        int64_t ours = bt_hf_tensor_row(tensor, first + row) - lowest;
        if (a)
            add_change(g, ours, rank, columns);
        for (int64_t column = 0; column < columns; column++)
            out[row * row_step + column * column_step] = g->weights.items[ours * columns + column];
    }
    return BT_OK;
}
