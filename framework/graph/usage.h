/* Where each value is made and used. */
#ifndef BT_GRAPH_USAGE_H
#define BT_GRAPH_USAGE_H

#include "graph/graph.h"

enum { BT_BEFORE_GRAPH = -1, BT_AFTER_GRAPH = INT32_MAX };

typedef struct {
    int32_t producer; /* a node's index, or BT_BEFORE_GRAPH */
    int32_t output;   /* which of its outputs */
    int32_t last_use; /* a node's index, the producer's if unused, or BT_AFTER_GRAPH for a result */
    int32_t uses;     /* being a result counts as one */
} bt_usage;

/* An array by value, which the caller frees. NULL if the graph has failed, or now does. */
bt_usage *bt_usage_find(bt_graph *g);

#endif
