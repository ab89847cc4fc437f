/* Qwen3.5's MoE text model: the dense one's token mixers, with many small experts beside a gated
 * shared one in every layer. */
#include "nn/gated_shared_expert.h"
#include "nn/hybrid.h"

static const bt_field fields[] = {
    {"vocab_size", .fallback = "248320"},
    {"hidden_size", .fallback = "2048"},
    {"num_hidden_layers", .fallback = "40"},
    {"num_key_value_heads", .fallback = "2"},
    {"moe_intermediate_size", .fallback = "512"},
    {"num_local_experts", .fallback = "256", .config_key = "num_experts"},
    {"intermediate_size", .flags = BT_FIELD_NOT_IN_CONFIG},
    {"norm_topk_prob", .fallback = "true", .flags = BT_FIELD_ONLY_DEFAULT | BT_FIELD_NOT_IN_CONFIG},
    {"shared_expert_intermediate_size", BT_FIELD_INTEGER, "512",
     "The size of the expert that every token goes to.", .least = 1, .most = 1048576},
    {0},
};

static bt_value feed_forward(bt_graph *g, const bt_model_config *c, int layer, bt_value x)
{
    (void)layer;
    return bt_moe_with_gated_shared_expert(g, c, x, true);
}

static bt_value block(bt_graph *g, const bt_model_config *c, int layer, bt_value x,
                      bt_value positions)
{
    bt_block_options options = bt_hybrid_block_options(c, layer, bt_hybrid_deltanet);
    options.feed_forward = feed_forward;
    return bt_transformer_block(g, c, layer, x, positions, &options);
}

static bt_prediction build(bt_graph *g, const bt_model_config *c, bt_value tokens,
                           bt_value positions)
{
    const bt_transformer_parts parts = {block, .final_norm = bt_zero_centred_norm};
    return bt_transformer(g, c, tokens, positions, parts);
}

const bt_family bt_family_qwen3_5_moe_text = {
    sizeof(bt_family),
    "qwen3_5_moe_text",
    build,
    .fields = {fields, bt_hybrid_fields, bt_moe_fields, bt_transformer_fields, bt_inert_fields},
    .settle = bt_hybrid_settle,
    .huggingface_class = "Qwen3_5MoeForCausalLM",
    .weights = {bt_hybrid_weights, bt_gated_shared_expert_weights, bt_moe_weights,
                bt_transformer_weights},
    BT_TRANSFORMER_HOOKS,
    .write_config = bt_transformer_write_config,
};
