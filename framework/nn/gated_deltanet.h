/* Gated DeltaNet (arXiv:2412.06464): linear attention with a recurrent state of fixed size. */
#ifndef BT_NN_GATED_DELTANET_H
#define BT_NN_GATED_DELTANET_H

#include "blutrain/model.h"

typedef struct {
    int64_t key_heads, value_heads; /* the first divides the second */
    int64_t key_dim, value_dim, conv_taps;
    bool fused_gate; /* one matrix, "qkvz", in place of "qkv" and the output gate's "z" */
} bt_deltanet_options;

/* Makes its parameters in the current scope. Their rows go by key head, so tensor parallelism
 * shards them by those. */
bt_value bt_gated_deltanet(bt_graph *g, const bt_model_config *c, bt_value x,
                           const bt_deltanet_options *options);

#endif
