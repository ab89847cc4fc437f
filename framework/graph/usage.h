/* Def-use information: the node that produces each value, and its last use. */
#ifndef BT_GRAPH_USAGE_H
#define BT_GRAPH_USAGE_H

#include "graph/graph.h"

enum { BT_BEFORE_GRAPH = -1, BT_AFTER_GRAPH = INT32_MAX };

typedef struct {
    int32_t producer;  /* a node's index, or BT_BEFORE_GRAPH */
    int32_t output;    /* which of its outputs */
    int32_t first_use; /* a node's index, or 0 if no node reads it */
    int32_t last_use;  /* a node's index (the producer's if unused), or BT_AFTER_GRAPH */
    int32_t uses;      /* being a graph output counts as one */
} bt_usage;

/* Returns an array indexed by value, which the caller frees. NULL if the graph has failed. */
bt_usage *bt_usage_find(bt_graph *g);

/* Whether the op can write that output over `input`, in every slot in which the node reads it. */
bool bt_node_may_overwrite(const bt_node *node, int output, bt_value input);

#endif
