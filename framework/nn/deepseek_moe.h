/* DeepSeek-V3's MoE layer (arXiv:2412.19437), with its fields and weight names: sigmoid routing
 * with a bias and groups, shared experts, and dense first layers. */
#ifndef BT_NN_DEEPSEEK_MOE_H
#define BT_NN_DEEPSEEK_MOE_H

#include "nn/transformer.h"

extern const bt_field bt_deepseek_moe_fields[];
extern const bt_weight_rule bt_deepseek_moe_weights[]; /* beside bt_moe_weights */

/* bt_transformer_settle, and the checks of the groups. */
void bt_deepseek_moe_settle(bt_config *c);

bt_feed_forward bt_deepseek_moe;

#endif
