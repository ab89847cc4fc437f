#include "nn/deepseek_moe.h"

#include <inttypes.h>

#include "nn/transformer_config.h"

const bt_field bt_deepseek_moe_fields[] = {
    {"num_local_experts", .config_key = "n_routed_experts"},
    BT_ROUTER_FIELDS,
    BT_EXPERT_SIZE_FIELD,
    {"n_shared_experts", BT_FIELD_INTEGER, "1", "The experts that every token goes to.",
     .most = 1024},
    {"first_k_dense_replace", BT_FIELD_INTEGER, "1", "The first so many layers are dense.",
     .most = 1 << 30},
    {"n_group", BT_FIELD_INTEGER, "1", "The groups that the routed experts form.", .least = 1,
     .most = 32},
    {"topk_group", BT_FIELD_INTEGER, "1", "The groups from which a token chooses.", .least = 1,
     .most = 32},
    {"norm_topk_prob", BT_FIELD_FLAG, "true", "Whether a token's gates are divided by their sum.",
     .flags = BT_FIELD_NULLABLE},
    {"routed_scaling_factor", BT_FIELD_REAL, "1", "The gates are multiplied by it.", .least = 1e-30,
     .most = 1e30},
    {"router_bias_rate", BT_FIELD_REAL, "0",
     "How far each step moves the routing bias towards an even load; 0 leaves it as it is.", 0, 1,
     .flags = BT_FIELD_GUARDED | BT_FIELD_NOT_IN_CONFIG},
    {"scoring_func", BT_FIELD_WORD, "sigmoid", .flags = BT_FIELD_ONLY_DEFAULT},
    {"topk_method", BT_FIELD_WORD, "noaux_tc", .flags = BT_FIELD_ONLY_DEFAULT},
    {"moe_layer_freq", BT_FIELD_INTEGER, "1", .flags = BT_FIELD_ONLY_DEFAULT},
    BT_INERT_FIELD("num_nextn_predict_layers"),
    BT_INERT_FIELD("ep_size"),
    {0},
};

const bt_weight_rule bt_deepseek_moe_weights[] = {
    {BT_IN_LAYER("ffn.routing", "mlp.gate.e_score_correction_bias")},
    {BT_IN_LAYER("ffn.shared.up", "mlp.shared_experts.gate_proj.*"), BT_GATE_ROWS},
    {BT_IN_LAYER("ffn.shared.up", "mlp.shared_experts.up_proj.*"), BT_UP_ROWS},
    {BT_IN_LAYER("ffn.shared.down", "mlp.shared_experts.down_proj.*")},
    {0},
};

void bt_deepseek_moe_settle(bt_config *c)
{
    bt_transformer_settle(c);
    const int64_t experts = bt_config_integer(c, "num_local_experts");
    const int64_t groups = bt_config_integer(c, "n_group");
    const int64_t chosen = bt_config_integer(c, "topk_group");
    if (chosen > groups)
        bt_config_refuse(c, "topk_group", "n_group is only %" PRId64 "; lower it", groups);
    else if (chosen < groups && (experts % groups || experts / groups < 2))
        bt_config_refuse(c, "n_group",
                         "it must divide the %" PRId64 " experts into groups of two or more",
                         experts);
    else if (chosen < groups &&
             chosen * (experts / groups) < bt_config_integer(c, "num_experts_per_tok"))
        bt_config_refuse(c, "topk_group",
                         "these groups hold fewer experts than num_experts_per_tok; raise it");
}

bt_value bt_deepseek_moe(bt_graph *g, const bt_model_config *c, int layer, bt_value x)
{
    const bt_config *f = c->fields;
    if (!bt_layer_has_experts(f, layer))
        return bt_mlp(g, c, x, c->ffn);
    const bt_routing_options routing = {
        .sigmoid = true,
        .unnormalized = !bt_config_flag(f, "norm_topk_prob"),
        .scale = bt_config_real(f, "routed_scaling_factor"),
        .bias = bt_running_average(g, "routing.bias", BT_DIMS({c->experts.size, BT_ROLE_NONE}), 0),
        .groups = (int)bt_config_integer(f, "n_group"),
        .top_groups = (int)bt_config_integer(f, "topk_group"),
        .bias_rate = bt_config_real(f, "router_bias_rate"),
    };
    const int64_t size = bt_config_integer(f, "moe_intermediate_size");
    const int64_t shared_size = size * bt_config_integer(f, "n_shared_experts");
    bt_scope_begin(g, "shared");
    bt_value shared = shared_size ? bt_mlp(g, c, x, (bt_dim){shared_size, BT_ROLE_FFN}) : BT_NONE;
    bt_scope_end(g);
    bt_value routed = bt_moe_with(g, c, x, (bt_dim){size, BT_ROLE_FFN},
                                  (bt_moe_options){routing, .fp32_logits = true});
    return shared ? bt_add(g, routed, shared) : routed;
}
