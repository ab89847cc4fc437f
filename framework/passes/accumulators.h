/* Running totals: gradients and the loss. Each is a chain of additions from a port back to it. */
#ifndef BT_PASSES_ACCUMULATORS_H
#define BT_PASSES_ACCUMULATORS_H

#include "graph/graph.h"

enum { BT_NO_IO = -1 };

bool bt_graph_io_is_accumulator(const bt_graph_io *io);

/* For each value, the index of the port whose total so far it is, or BT_NO_IO. An addition of
 * the chain has that total as its first operand. The caller frees the array; NULL fails the graph.
 */
int *bt_accumulators_find(bt_graph *g);

#endif
