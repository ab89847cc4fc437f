#include "nn/gated_shared_expert.h"

#include "nn/transformer.h"
#include "nn/transformer_config.h"

bt_value bt_moe_with_gated_shared_expert(bt_graph *g, const bt_model_config *c, bt_value x,
                                         bool normalized)
{
    const bt_dim intermediate = {bt_config_integer(c->fields, "moe_intermediate_size"),
                                 BT_ROLE_FFN};
    const bt_routing_options routing = {.unnormalized = !normalized};
    const bt_dim shared_size = {bt_config_integer(c->fields, "shared_expert_intermediate_size"),
                                BT_ROLE_FFN};
    bt_scope_begin(g, "shared");
    bt_value gate = bt_linear(g, "router", x, BT_DIMS({1, BT_ROLE_NONE}),
                              (bt_linear_options){c->init_std, false});
    bt_value shared = bt_multiply(g, bt_sigmoid(g, gate), bt_mlp(g, c, x, shared_size));
    bt_scope_end(g);
    return bt_add(g, bt_moe(g, c, x, intermediate, routing), shared);
}

const bt_weight_rule bt_gated_shared_expert_weights[] = {
    {BT_IN_LAYER("ffn.shared.router", "mlp.shared_expert_gate.*")},
    {BT_IN_LAYER("ffn.shared.up", "mlp.shared_expert.gate_proj.*"), BT_GATE_ROWS},
    {BT_IN_LAYER("ffn.shared.up", "mlp.shared_expert.up_proj.*"), BT_UP_ROWS},
    {BT_IN_LAYER("ffn.shared.down", "mlp.shared_expert.down_proj.*")},
    {0},
};

bt_value bt_qwen_moe(bt_graph *g, const bt_model_config *c, int layer, bt_value x)
{
    if (!bt_layer_has_experts(c->fields, layer))
        return bt_mlp(g, c, x, c->ffn);
    return bt_moe_with_gated_shared_expert(g, c, x, bt_config_flag(c->fields, "norm_topk_prob"));
}
