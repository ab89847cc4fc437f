#include "parallel/totals.h"

#include <stdlib.h>

#include "ops/ops.h"

bool bt_port_is_total(const bt_port *port)
{
    return port->in && port->out;
}

int *bt_totals_find(bt_graph *g)
{
    int *ports = bt_graph_failed(g) ? NULL : calloc(g->types.count, sizeof *ports);
    if (!ports) {
        bt_graph_fail_allocation(g);
        return NULL;
    }
    for (size_t value = 0; value < g->types.count; value++)
        ports[value] = BT_NO_PORT;
    BT_EACH(port, g->ports)
        if (bt_port_is_total(port))
            ports[port->in] = (int)(port - g->ports.items);
    BT_EACH(node, g->nodes)
        if (node->op == &bt_op_add)
            ports[node->out[0]] = ports[node->in[0]];
    return ports;
}
