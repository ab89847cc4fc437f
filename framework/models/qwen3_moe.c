/* Qwen3-MoE: Qwen3's QK norm, with many small experts, and dense layers where the config says so.
 */
#include "nn/transformer.h"
#include "nn/transformer_config.h"

static const bt_field fields[] = {
    {"vocab_size", .fallback = "151936"},
    {"hidden_size", .fallback = "2048"},
    {"intermediate_size", .fallback = "6144"},
    {"num_hidden_layers", .fallback = "24"},
    {"num_key_value_heads", .fallback = "4"},
    {"max_position_embeddings", .fallback = "32768"},
    {"moe_intermediate_size", .fallback = "768"},
    {"num_local_experts", .fallback = "128", .config_key = "num_experts"},
    {"decoder_sparse_step", BT_FIELD_INTEGER, "1", "Every so many layers has experts.", .least = 1,
     .most = 1024},
    {"mlp_only_layers", BT_FIELD_INTEGER, NULL, "Layers that are dense all the same.", 0, 1023,
     .flags = BT_FIELD_LIST | BT_FIELD_NULLABLE},
    {"use_sliding_window", BT_FIELD_FLAG, "false", .help = "Whether sliding_window applies."},
    BT_SLIDING_WINDOW_FIELD("4096"),
    BT_ATTENTION_BIAS_FIELD("false"),
    {0},
};

static bt_value feed_forward(bt_graph *g, const bt_model_config *c, int layer, bt_value x)
{
    if (!bt_layer_has_experts(c->fields, layer))
        return bt_mlp(g, c, x, c->ffn);
    const bt_dim intermediate = {bt_config_integer(c->fields, "moe_intermediate_size"),
                                 BT_ROLE_FFN};
    const bt_routing_options routing = {.unnormalized =
                                            !bt_config_flag(c->fields, "norm_topk_prob")};
    return bt_moe(g, c, x, intermediate, routing);
}

static bt_value block(bt_graph *g, const bt_model_config *c, int layer, bt_value x,
                      bt_value positions)
{
    bt_block_options options = bt_block_options_of(c, bt_rope_of(c));
    options.attention.qk_norm = BT_QK_NORM_PER_HEAD;
    options.attention.attention.window =
        bt_layer_window(c->fields, layer, bt_config_flag(c->fields, "use_sliding_window"));
    options.feed_forward = feed_forward;
    return bt_transformer_block(g, c, layer, x, positions, &options);
}

static bt_prediction build(bt_graph *g, const bt_model_config *c, bt_value tokens,
                           bt_value positions)
{
    return bt_transformer(g, c, tokens, positions, (bt_transformer_parts){.block = block});
}

const bt_family bt_family_qwen3_moe = {
    sizeof(bt_family),
    "qwen3_moe",
    build,
    .fields = {fields, bt_moe_fields, bt_transformer_fields, bt_inert_fields},
    .settle = bt_transformer_settle,
    .huggingface_class = "Qwen3MoeForCausalLM",
    .weights = {bt_moe_weights, bt_transformer_weights},
    BT_TRANSFORMER_HOOKS,
    .write_config = bt_transformer_write_config,
};
