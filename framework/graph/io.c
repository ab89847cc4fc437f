/* A graph's inputs, outputs and parameters, and their hash index. */
#include <stdlib.h>
#include <string.h>
#include <xxhash.h>

#include "graph/graph.h"

const bt_type *bt_graph_io_type(const bt_graph *g, const bt_graph_io *io)
{
    return bt_type_of(g, io->in ? io->in : io->out);
}

bool bt_graph_io_is_parameter(const bt_graph_io *io)
{
    return io->kind == BT_IO_WEIGHT || io->kind == BT_IO_COEFFICIENTS;
}

const char *bt_name_within_model(const bt_graph_io *io)
{
    return io->of_frozen_model ? strchr(io->name.text, '.') + 1 : io->name.text;
}

uint64_t bt_graph_io_key(const bt_graph_io *io, uint64_t seed)
{
    const char *name = bt_name_within_model(io);
    return XXH3_64bits_withSeed(name, strlen(name), seed);
}

/* The hash slot that holds the name's entry, or the empty one where it would go. A parameter and
 * its gradient share a name; no other two entries may. */
static uint32_t *name_slot(const bt_graph *g, const char *name, bool gradient)
{
    const struct bt_graph_io_index *index = &g->io_index;
    for (size_t at = XXH3_64bits_withSeed(name, strlen(name), gradient);; at++) {
        uint32_t *slot = &index->by_name[at & (index->size - 1)];
        const bt_graph_io *io = *slot ? &g->ios.items[*slot - 1] : NULL;
        if (!io || ((io->kind == BT_IO_GRADIENT) == gradient && strcmp(io->name.text, name) == 0))
            return slot;
    }
}

static uint32_t *input_slot(const bt_graph *g, bt_value in)
{
    const struct bt_graph_io_index *index = &g->io_index;
    for (size_t at = XXH3_64bits(&in, sizeof in);; at++) {
        uint32_t *slot = &index->by_input[at & (index->size - 1)];
        if (!*slot || g->ios.items[*slot - 1].in == in)
            return slot;
    }
}

bt_graph_io *bt_graph_io_find(const bt_graph *g, const char *name, bt_graph_io_kind kind)
{
    uint32_t number = g->io_index.size ? *name_slot(g, name, kind == BT_IO_GRADIENT) : 0;
    return number && g->ios.items[number - 1].kind == kind ? &g->ios.items[number - 1] : NULL;
}

bt_graph_io *bt_graph_io_of(const bt_graph *g, bt_value in)
{
    uint32_t number = in != BT_NONE && g->io_index.size ? *input_slot(g, in) : 0;
    return number ? &g->ios.items[number - 1] : NULL;
}

static void index_io(bt_graph *g, size_t index)
{
    const bt_graph_io *io = &g->ios.items[index];
    *name_slot(g, io->name.text, io->kind == BT_IO_GRADIENT) = (uint32_t)index + 1;
    if (io->in)
        *input_slot(g, io->in) = (uint32_t)index + 1;
}

void bt_graph_io_reindex(bt_graph *g)
{
    size_t size = 16;
    while (size < 4 * g->ios.count)
        size *= 2;
    free(g->io_index.by_name);
    uint32_t *tables = calloc(2 * size, sizeof *tables);
    g->io_index = tables ? (struct bt_graph_io_index){tables, tables + size, size}
                         : (struct bt_graph_io_index){0};
    if (!tables)
        bt_graph_fail_allocation(g);
    for (size_t i = 0; tables && i < g->ios.count; i++)
        index_io(g, i);
}

static void push_io(bt_graph *g, bt_graph_io io)
{
    if (g->io_index.size && *name_slot(g, io.name.text, io.kind == BT_IO_GRADIENT))
        bt_graph_fail(g, "the name %s is taken: give each layer its own", io.name.text);
    if (bt_graph_failed(g))
        return;
    if (!BT_PUSH(g->ios, io))
        bt_graph_fail_allocation(g);
    else if (2 * g->ios.count > g->io_index.size)
        bt_graph_io_reindex(g);
    else
        index_io(g, g->ios.count - 1);
}

bt_value bt_graph_io_add(bt_graph *g, bt_graph_io io, bt_type type)
{
    io.in = bt_value_create(g, type);
    if (!io.in)
        return BT_NONE;
    io.extent = bt_shard_extent_whole(type.shape);
    push_io(g, io);
    if (g->observer && !bt_graph_failed(g))
        g->observer->on_io(g, &io);
    return bt_graph_failed(g) ? BT_NONE : io.in;
}

bt_value bt_input(bt_graph *g, const char *name, bt_dtype dtype, bt_shape shape)
{
    return bt_graph_io_add(g, (bt_graph_io){.name = bt_scoped_name(g, name)},
                           (bt_type){dtype, shape});
}

void bt_output(bt_graph *g, const char *name, bt_value value)
{
    push_io(g, (bt_graph_io){.name = bt_scoped_name(g, name), .out = value});
}

void bt_overwrite(bt_graph *g, bt_value input, bt_value value)
{
    bt_graph_io *io = bt_graph_io_of(g, input);
    if (io)
        io->out = value;
    else
        bt_graph_fail(g, "only an input can be overwritten");
}

bt_value bt_weight(bt_graph *g, const char *name, bt_shape shape, double init_std)
{
    bt_graph_io io = {bt_scoped_name(g, name), BT_IO_WEIGHT, .init_std = init_std};
    return bt_graph_io_add(g, io, (bt_type){bt_precision_dtype(g->precision), shape});
}

bt_value bt_random_coefficients(bt_graph *g, const char *name, bt_shape shape, double mean,
                                double init_std)
{
    bt_graph_io io = {bt_scoped_name(g, name), BT_IO_COEFFICIENTS, .mean = mean,
                      .init_std = init_std};
    return bt_graph_io_add(g, io, (bt_type){BT_F32, shape});
}

bt_value bt_coefficients(bt_graph *g, const char *name, bt_shape shape, double value)
{
    return bt_random_coefficients(g, name, shape, value, 0);
}

bt_value bt_running_average(bt_graph *g, const char *name, bt_shape shape, double value)
{
    bt_graph_io io = {bt_scoped_name(g, name), BT_IO_COEFFICIENTS, .mean = value, .averaged = true};
    return bt_graph_io_add(g, io, (bt_type){BT_F32, shape});
}

bool bt_is_training(const bt_graph *g)
{
    return g->sample_keys != BT_NONE;
}
