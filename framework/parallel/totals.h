/* Running totals: gradients and the loss. Each is a chain of additions from a port back to it. */
#ifndef BT_PARALLEL_TOTALS_H
#define BT_PARALLEL_TOTALS_H

#include "graph/graph.h"

enum { BT_NO_PORT = -1 };

bool bt_port_is_total(const bt_port *port);

/* For each value, the index of the port whose total so far it is, or BT_NO_PORT. An addition of
 * the chain has that total as its first operand. The caller frees the array; NULL fails the graph.
 */
int *bt_totals_find(bt_graph *g);

#endif
