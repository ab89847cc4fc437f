/* Qwen3-Next: Gated DeltaNet in most layers and gated attention in the others, with many small
 * experts beside a gated shared one. */
#include "nn/gated_shared_expert.h"
#include "nn/hybrid.h"

static const bt_field fields[] = {
    {"vocab_size", .fallback = "151936"},
    {"hidden_size", .fallback = "2048"},
    {"intermediate_size", .fallback = "5632"},
    {"num_hidden_layers", .fallback = "48"},
    {"num_key_value_heads", .fallback = "2"},
    {"moe_intermediate_size", .fallback = "512"},
    {"num_experts_per_tok", .fallback = "10"},
    {"norm_topk_prob", .fallback = "true"},
    {"num_local_experts", .fallback = "512", .config_key = "num_experts"},
    {"shared_expert_intermediate_size", BT_FIELD_INTEGER, "512",
     "The size of the expert that every token goes to.", .least = 1, .most = 1048576},
    {"decoder_sparse_step", BT_FIELD_INTEGER, "1", "Every so many layers has experts.", .least = 1,
     .most = 1024},
    {"mlp_only_layers", BT_FIELD_INTEGER, NULL, "Layers that are dense all the same.", 0, 1023,
     .flags = BT_FIELD_LIST | BT_FIELD_NULLABLE},
    {0},
};

static bt_value block(bt_graph *g, const bt_model_config *c, int layer, bt_value x,
                      bt_value positions)
{
    bt_block_options options = bt_hybrid_block_options(c, layer, bt_hybrid_fused_deltanet);
    options.feed_forward = bt_qwen_moe;
    return bt_transformer_block(g, c, layer, x, positions, &options);
}

static bt_prediction build(bt_graph *g, const bt_model_config *c, bt_value tokens,
                           bt_value positions)
{
    const bt_transformer_parts parts = {block, .final_norm = bt_zero_centred_norm};
    return bt_transformer(g, c, tokens, positions, parts);
}

/* These two interleave each key head's rows as we do. */
static const bt_weight_rule weights[] = {
    {BT_IN_LAYER("attention.deltanet.qkvz", "linear_attn.in_proj_qkvz.*"), .output_dims = 2},
    {BT_IN_LAYER("attention.deltanet.ba", "linear_attn.in_proj_ba.*"), .output_dims = 3},
    {0},
};

const bt_family bt_family_qwen3_next = {
    sizeof(bt_family),
    "qwen3_next",
    build,
    .fields = {fields, bt_hybrid_fields, bt_moe_fields, bt_transformer_fields, bt_inert_fields},
    .settle = bt_hybrid_settle,
    .huggingface_class = "Qwen3NextForCausalLM",
    .weights = {weights, bt_hybrid_weights, bt_gated_shared_expert_weights, bt_moe_weights,
                bt_transformer_weights},
    BT_TRANSFORMER_HOOKS,
    .write_config = bt_transformer_write_config,
};
