#include "passes/accumulators.h"

#include <stdlib.h>

#include "ops/ops.h"

bool bt_graph_io_is_accumulator(const bt_graph_io *io)
{
    return io->in && io->out;
}

int *bt_accumulators_find(bt_graph *g)
{
    int *ios = bt_graph_failed(g) ? NULL : calloc(g->types.count, sizeof *ios);
    if (!ios) {
        bt_graph_fail_allocation(g);
        return NULL;
    }
    for (size_t value = 0; value < g->types.count; value++)
        ios[value] = BT_NO_IO;
    BT_EACH(io, g->ios)
        if (bt_graph_io_is_accumulator(io))
            ios[io->in] = (int)(io - g->ios.items);
    BT_EACH(node, g->nodes)
        if (node->op == &bt_op_add)
            ios[node->out[0]] = ios[node->in[0]];
    return ios;
}
