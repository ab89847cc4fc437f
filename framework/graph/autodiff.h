/* Reverse-mode automatic differentiation (autodiff), as a pass over the graph. */
#ifndef BT_GRAPH_AUTODIFF_H
#define BT_GRAPH_AUTODIFF_H

#include "graph/graph.h"

/* Appends the backward pass of `output`, whose own gradient is `seed`, or 1 for a scalar with
 * BT_NONE. The graph's auxiliary losses are differentiated too. Every parameter that is not frozen
 * gets an fp32 gradient accumulator, which each run adds to. */
void bt_differentiate(bt_graph *g, bt_value output, bt_value seed);

#endif
