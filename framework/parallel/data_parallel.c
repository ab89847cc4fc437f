#include "parallel/data_parallel.h"

#include <stdlib.h>

#include "ops/ops.h"

void bt_reduce_partials(bt_graph *g)
{
    bt_node_list nodes = bt_graph_take_nodes(g);
    BT_EACH(port, g->ports) {
        if (!port->partial)
            continue;
        /* The nodes go on reading the old value, which is now the sum. */
        bt_value sum = port->in;
        port->in = bt_value_create(g, *bt_type_of(g, sum));
        port->partial = false;
        bt_graph_append(g, (bt_node){&bt_op_all_reduce, {port->in}, {sum}, .origin = g->origin});
    }
    BT_EACH(node, nodes)
        bt_graph_append(g, *node);
    free(nodes.items);
}
