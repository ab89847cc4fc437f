#include "io/huggingface/gather.h"

#include <stdlib.h>
#include <string.h>

#include "kernels/nf4.h"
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
    for (int i = 0; i < BT_LORA_MODULES_MAX; i++) {
        free(gatherer->lora_a[i].items);
        free(gatherer->lora_b[i].items);
    }
}

static const bt_graph_io *find_parameter(const bt_graph *model, const char *name)
{
    BT_EACH(io, model->ios)
        if (bt_graph_io_is_parameter(io) && strcmp(io->name.text, name) == 0)
            return io;
    return NULL;
}

static bt_status read_rows(bt_gatherer *g, const bt_graph_io *io, int64_t first, int64_t rows,
                           int64_t columns, bt_floats *out, bt_error *err)
{
    bt_piece piece = {bt_shard_extent_whole(io->extent.whole), first * columns, rows * columns};
    if (!BT_RESERVE(*out, (size_t)piece.count))
        return BT_OUT_OF_MEMORY(err);
    return bt_checkpoint_read(&g->reader, io->name.text, &piece, out->items, err);
}

static bt_status read_adapters(bt_gatherer *g, const bt_graph_io *weight, bt_error *err)
{
    if (g->adapted == weight)
        return BT_OK;
    g->adapters = bt_adapters_of(&g->reader.checkpoint->spec->model, g->model, weight);
    for (int i = 0; i < g->adapters.count; i++) {
        const bt_graph_io *a =
            bt_adapter_parameter(g->model, weight, &g->adapters.items[i], "lora_a");
        const bt_graph_io *b =
            bt_adapter_parameter(g->model, weight, &g->adapters.items[i], "lora_b");
        BT_TRY(err, read_rows(g, a, 0, 1, bt_shape_elements(&a->extent.whole), &g->lora_a[i], err));
        BT_TRY(err, read_rows(g, b, 0, 1, bt_shape_elements(&b->extent.whole), &g->lora_b[i], err));
    }
    g->adapted = weight;
    return BT_OK;
}

static void add_change(const bt_gatherer *g, int64_t row, float *weights, int64_t columns)
{
    const bt_spec_model *spec = &g->reader.checkpoint->spec->model;
    const bt_shape *shape = &g->adapted->extent.whole;
    const float scale = (float)(spec->lora_alpha / (double)spec->lora_rank);
    const int64_t expert = shape->dims[0].role == BT_ROLE_EXPERT
                               ? row * columns / (bt_shape_elements(shape) / shape->dims[0].size)
                               : 0;
    for (int i = 0; i < g->adapters.count; i++) {
        const int64_t rank = g->adapters.items[i].module.rank;
        const int64_t own = bt_adapter_row(&g->adapters.items[i], g->adapted, row);
        for (int64_t k = 0; own >= 0 && k < rank; k++) {
            const float factor = scale * g->lora_b[i].items[own * rank + k];
            const float *a = g->lora_a[i].items + (expert * rank + k) * columns;
#pragma omp simd
            for (int64_t column = 0; column < columns; column++)
                weights[column] += factor * a[column];
        }
    }
}

bt_status bt_gather_rows(bt_gatherer *gatherer, const char *parameter, const bt_hf_tensor *tensor,
                         int64_t first, int64_t rows, float *out, bt_error *err)
{
    bt_gatherer *g = gatherer;
    const bt_graph_io *io = find_parameter(g->model, parameter);
    int64_t columns = tensor->columns;
    if (!io) {
        memset(out, 0, rows * columns * sizeof *out);
        return BT_OK;
    }
    int64_t lowest = bt_hf_tensor_row(tensor, first);
    int64_t spanned = bt_hf_tensor_row(tensor, first + rows - 1) + 1 - lowest;
    BT_TRY(err, read_rows(g, io, lowest, spanned, columns, &g->weights, err));
    /* The adapters were trained on the quantised weights. */
    if (io->nf4)
        bt_nf4_round(g->weights.items, spanned * columns / BT_NF4_BLOCK);
    BT_TRY(err, read_adapters(g, io, err));
    int64_t row_step = tensor->transposed ? 1 : columns,
            column_step = tensor->transposed ? rows : 1;
#pragma omp parallel for if (g->adapters.count)
    for (int64_t row = 0; row < rows; row++) {
        int64_t ours = bt_hf_tensor_row(tensor, first + row) - lowest;
        add_change(g, lowest + ours, g->weights.items + ours * columns, columns);
        for (int64_t column = 0; column < columns; column++)
            out[row * row_step + column * column_step] = g->weights.items[ours * columns + column];
    }
    return BT_OK;
}
