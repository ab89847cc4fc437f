/* The passes that turn any causal model into one that decodes. */
#ifndef BT_PASSES_DECODE_H
#define BT_PASSES_DECODE_H

#include "graph/graph.h"
#include "io/checkpoint/checkpoint.h"

/* Gives each attention a cache of `pages` pages, as a port that it updates in place. Adds the
 * inputs "starts" and "pages" of bt_paged_attention_args. */
void bt_page_attention(bt_graph *g, int64_t pages);

/* Gives the layers the product for few rows, which keeps in MXFP4 what the checkpoint has so. Their
 * additions and activations must be fused by now. */
void bt_skinny_layers(bt_graph *g, const bt_checkpoint *checkpoint);

#endif
