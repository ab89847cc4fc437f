/* Qwen1.5-MoE and Qwen2-MoE: many small experts beside a gated shared one, and dense layers where
 * the config says so. */
#include "nn/gated_shared_expert.h"
#include "nn/transformer.h"
#include "nn/transformer_config.h"

static const bt_field fields[] = {
    {"vocab_size", .fallback = "151936"},
    {"hidden_size", .fallback = "2048"},
    {"intermediate_size", .fallback = "5632"},
    {"num_hidden_layers", .fallback = "24"},
    {"num_attention_heads", .fallback = "16"},
    {"num_key_value_heads", .fallback = "16"},
    {"max_position_embeddings", .fallback = "32768"},
    {"num_experts_per_tok", .fallback = "4"},
    {"num_local_experts", .fallback = "60", .config_key = "num_experts"},
    {"decoder_sparse_step", BT_FIELD_INTEGER, "1", "Every so many layers has experts.", .least = 1,
     .most = 1024},
    {"mlp_only_layers", BT_FIELD_INTEGER, NULL, "Layers that are dense all the same.", 0, 1023,
     .flags = BT_FIELD_LIST | BT_FIELD_NULLABLE},
    {"use_sliding_window", BT_FIELD_FLAG, "false", .help = "Whether sliding_window applies."},
    BT_SLIDING_WINDOW_FIELD("4096"),
    {"max_window_layers", BT_FIELD_INTEGER, "28", "Even layers below this slide.", .most = 1 << 30},
    BT_LAYER_TYPES_FIELD("by the last three keys"),
    {"shared_expert_intermediate_size", BT_FIELD_INTEGER, "5632",
     "The size of the expert that every token goes to.", .least = 1, .most = 1048576},
    {"qkv_bias", BT_FIELD_FLAG, "true", .help = "Whether queries, keys and values have biases."},
    {0},
};

static bt_value block(bt_graph *g, const bt_model_config *c, int layer, bt_value x,
                      bt_value positions)
{
    bt_block_options options = bt_block_options_of(c, bt_rope_of(c));
    bool slides = layer % 2 == 0 && layer < bt_config_integer(c->fields, "max_window_layers");
    options.attention.qkv_bias = c->qkv_bias;
    if (bt_config_flag(c->fields, "use_sliding_window"))
        options.attention.attention.window = bt_layer_window(c->fields, layer, slides);
    options.feed_forward = bt_qwen_moe;
    return bt_transformer_block(g, c, layer, x, positions, &options);
}

static bt_prediction build(bt_graph *g, const bt_model_config *c, bt_value tokens,
                           bt_value positions)
{
    return bt_transformer(g, c, tokens, positions, (bt_transformer_parts){.block = block});
}

const bt_family bt_family_qwen2_moe = {
    sizeof(bt_family),
    "qwen2_moe",
    build,
    .fields = {fields, bt_moe_fields, bt_transformer_fields, bt_inert_fields},
    .settle = bt_transformer_settle,
    .huggingface_class = "Qwen2MoeForCausalLM",
    .weights = {bt_gated_shared_expert_weights, bt_moe_weights, bt_transformer_weights},
    BT_TRANSFORMER_HOOKS,
    .write_config = bt_transformer_write_config,
};
