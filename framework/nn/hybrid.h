/* What hybrid models share, in Qwen3-Next's design: most layers mix tokens by Gated DeltaNet, and
 * the others by gated attention. All norms but DeltaNet's own multiply by 1 + weight. */
#ifndef BT_NN_HYBRID_H
#define BT_NN_HYBRID_H

#include "nn/transformer.h"
#include "nn/transformer_config.h"

/* They go before bt_transformer_fields. */
extern const bt_field bt_hybrid_fields[];
void bt_hybrid_settle(bt_config *c);

/* Gated DeltaNet in the config's sizes, without and with bt_deltanet_options' fused_gate. */
bt_token_mixer bt_hybrid_deltanet, bt_hybrid_fused_deltanet;

/* For that layer's bt_transformer_block. `linear` mixes the tokens where it has no attention. */
bt_block_options bt_hybrid_block_options(const bt_model_config *c, int layer,
                                         bt_token_mixer *linear);

/* bt_hybrid_deltanet's names. */
extern const bt_weight_rule bt_hybrid_weights[];

#endif
