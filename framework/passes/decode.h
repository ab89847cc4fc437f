/* The passes that turn any causal model into one that decodes. */
#ifndef BT_PASSES_DECODE_H
#define BT_PASSES_DECODE_H

#include "graph/graph.h"

typedef struct {
    int64_t pages;        /* of each KV cache */
    int64_t listed_pages; /* in a step, by all its sequences */
    int64_t slots;        /* of each recurrent state */
} bt_decode_capacity;

/* Runs each op's `decode` hook. Adds the inputs "starts" and "pages" of bt_paged_attention_args,
 * "slots" of kernels/recurrent_state.h, and an input for each state, which is updated in place. */
void bt_add_decode_state(bt_graph *g, bt_decode_capacity capacity);

/* Whether a weight is to stay in MXFP4. */
typedef bool bt_is_quantized(const void *context, const bt_graph_io *weight);

/* Switches the linear layers to the skinny GEMM. Their residuals and activations must be fused by
 * now. */
void bt_skinny_layers(bt_graph *g, bt_is_quantized *is_quantized, const void *context);

#endif
