/* Data parallelism. Each rank runs the step on its own samples, so whatever is summed over samples
 * is left as a partial sum. */
#ifndef BT_PARALLEL_DATA_PARALLEL_H
#define BT_PARALLEL_DATA_PARALLEL_H

#include "graph/graph.h"

/* Sums each partial input over the ranks before anything reads it. */
void bt_reduce_partials(bt_graph *g);

#endif
