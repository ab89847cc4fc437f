/* Turns any causal model into one that decodes a token at a time. */
#ifndef BT_INFER_KV_CACHE_H
#define BT_INFER_KV_CACHE_H

#include "graph/graph.h"

/* Gives each attention a cache of `capacity` tokens, as a port that it updates in place. */
void bt_cache_attention(bt_graph *g, bt_value positions, int64_t capacity);

#endif
