/* Accumulators: gradients, the loss and metrics. Each is a chain of additions from a graph input
 * back to its memory. */
#ifndef BT_PASSES_ACCUMULATORS_H
#define BT_PASSES_ACCUMULATORS_H

#include "graph/graph.h"

enum { BT_NO_IO = -1 };

bool bt_graph_io_is_accumulator(const bt_graph_io *io);

/* For each value that is a link of such a chain, the index of its accumulator in `ios`; otherwise
 * BT_NO_IO. An addition of the chain has the sum so far as its first operand. The caller frees the
 * array; NULL fails the graph. */
int *bt_accumulators_find(bt_graph *g);

#endif
