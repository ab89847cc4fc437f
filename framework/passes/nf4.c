/* QLoRA's frozen matrices. Each becomes an input of packed words, and is unpacked once for each
 * block and direction, so that it is whole only while its block runs. */
#include <stdlib.h>
#include <string.h>

#include "ops/ops.h"
#include "passes/passes.h"

typedef struct {
    bt_value packed, unpacked;
    int blocks_begun; /* where it was last unpacked */
    bool backward;
} matrix;

void bt_choose_nf4(bt_graph *g, size_t first_io)
{
    for (bt_graph_io *io = g->ios.items + first_io; io < g->ios.items + g->ios.count; io++) {
        const bt_shape *shape = &io->extent.whole;
        int64_t inputs = 1;
        for (int dim = shape->rank - io->contracted; dim < shape->rank; dim++)
            inputs *= shape->dims[dim].size;
        const bool is_router = strstr(io->name.text, ".router.") != NULL;
        io->nf4 = io->kind == BT_IO_WEIGHT && io->in_base && !io->adapter && !is_router &&
                  bt_shape_find(shape, BT_ROLE_VOCAB) < 0 && inputs % BT_NF4_BLOCK == 0;
    }
}

/* Blocks must be those of the whole matrix, or the weights would depend on the layout. */
static void check_shard(bt_graph *g, const bt_graph_io *io)
{
    const bt_shard_extent *extent = &io->extent;
    int64_t inner = 1;
    for (int dim = extent->whole.rank - 1; dim >= 0; inner *= extent->whole.dims[dim--].size)
        if (extent->sizes[dim] < extent->whole.dims[dim].size &&
            (extent->sizes[dim] * inner % BT_NF4_BLOCK ||
             extent->starts[dim] * inner % BT_NF4_BLOCK))
            bt_graph_fail(g,
                          "model.frozen_dtype: a shard of %s would cut NF4's blocks of %d; lower "
                          "parallel.tensor",
                          io->name.text, BT_NF4_BLOCK);
}

static bt_value unpacked(bt_graph *g, matrix *m, bt_value whole)
{
    const bool backward = g->origin.phase != BT_PHASE_FORWARD;
    if (!m->unpacked || m->blocks_begun != g->origin.blocks_begun || m->backward != backward)
        *m = (matrix){m->packed, bt_nf4_unpack(g, m->packed, *bt_type_of(g, whole)),
                      g->origin.blocks_begun, backward};
    return m->unpacked;
}

static void rewrite(bt_graph *g, matrix *matrices)
{
    BT_EACH(io, g->ios) {
        if (!io->nf4)
            continue;
        check_shard(g, io);
        const int64_t blocks = bt_shape_elements(&bt_type_of(g, io->in)->shape) / BT_NF4_BLOCK;
        matrix *m = &matrices[io->in];
        io->in = m->packed = bt_value_create(
            g, (bt_type){BT_I32, BT_DIMS({blocks * BT_NF4_BLOCK_WORDS, BT_ROLE_NONE})});
    }
    bt_graph_io_reindex(g);
    const struct bt_origin outside = g->origin;
    bt_node_list nodes = bt_graph_take_nodes(g);
    BT_EACH(node, nodes) {
        g->origin = node->origin;
        for (int i = 0; i < BT_INPUT_SLOTS; i++)
            if (matrices[node->in[i]].packed)
                node->in[i] = unpacked(g, &matrices[node->in[i]], node->in[i]);
        bt_graph_keep(g, node);
    }
    g->origin = outside;
    bt_graph_recycle_nodes(g, nodes);
}

void bt_use_nf4(bt_graph *g)
{
    bool any = false;
    BT_EACH(io, g->ios)
        any |= io->nf4;
    matrix *matrices = any ? calloc(g->types.count, sizeof *matrices) : NULL;
    if (matrices)
        rewrite(g, matrices);
    else if (any)
        bt_graph_fail_allocation(g);
    free(matrices);
}
