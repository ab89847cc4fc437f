/* Qwen's MoE layer: routed experts beside a shared one, whose output a sigmoid gates. */
#ifndef BT_NN_GATED_SHARED_EXPERT_H
#define BT_NN_GATED_SHARED_EXPERT_H

#include "blutrain/model.h"

/* It reads moe_intermediate_size and shared_expert_intermediate_size. With `normalized`, a token's
 * routing gates sum to 1. */
bt_value bt_moe_with_gated_shared_expert(bt_graph *g, const bt_model_config *c, bt_value x,
                                         bool normalized);

/* That by the config's norm_topk_prob, or an MLP in a layer that has no experts. */
bt_value bt_qwen_moe(bt_graph *g, const bt_model_config *c, int layer, bt_value x);

/* The shared expert's names. bt_moe_weights has the others. */
extern const bt_weight_rule bt_gated_shared_expert_weights[];

#endif
