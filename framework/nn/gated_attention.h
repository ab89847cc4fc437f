/* Gated attention (arXiv:2505.06708): a sigmoid of the input gates each element of each head's
 * output. */
#ifndef BT_NN_GATED_ATTENTION_H
#define BT_NN_GATED_ATTENTION_H

#include "nn/transformer.h"

/* Like bt_self_attention, but in "qkv" each query's rows are followed by its gate's. So the rules
 * of bt_transformer_weights map it to a q_proj of twice the rows. */
bt_value bt_gated_attention(bt_graph *g, const bt_model_config *c, bt_value x, bt_value positions,
                            const bt_self_attention_options *options);

#endif
