/* SmolLM3: Llama with no RoPE (NoPE) in some layers. */
#include "nn/transformer.h"
#include "nn/transformer_config.h"

static const bt_field fields[] = {
    {"vocab_size", .fallback = "128256"},
    {"hidden_size", .fallback = "2048"},
    {"num_hidden_layers", .fallback = "36"},
    {"num_attention_heads", .fallback = "16"},
    {"num_key_value_heads", .fallback = "4"},
    {"max_position_embeddings", .fallback = "32768"},
    {"rope_theta", .fallback = "2e6"},
    {"tie_word_embeddings", .fallback = "true"},
    {"pad_token_id", .fallback = "128004"},
    BT_ATTENTION_BIAS_FIELD("false"),
    {"mlp_bias", BT_FIELD_FLAG, "false", .help = "Whether the MLP has biases."},
    {"no_rope_layer_interval", BT_FIELD_INTEGER, "4", "Every so many layers has no RoPE.",
     .least = 1, .most = 1 << 30},
    {"no_rope_layers", BT_FIELD_INTEGER, NULL, "1 for each layer that has RoPE, in place of that.",
     0, 1, .flags = BT_FIELD_LIST | BT_FIELD_NULLABLE},
    {"use_sliding_window", BT_FIELD_FLAG, "false",
     .help = "Whether the layers without RoPE slide."},
    BT_SLIDING_WINDOW_FIELD(NULL),
    BT_LAYER_TYPES_FIELD("by the last two keys"),
    {0},
};

static bt_value block(bt_graph *g, const bt_model_config *c, int layer, bt_value x,
                      bt_value positions)
{
    const bt_config *f = c->fields;
    bool has_rope = bt_config_has(f, "no_rope_layers")
                        ? bt_config_integer(f, "no_rope_layers.%d", layer)
                        : (layer + 1) % bt_config_integer(f, "no_rope_layer_interval");
    bt_block_options options =
        bt_block_options_of(c, has_rope ? bt_rope_of(c) : (bt_rope_table){0});
    options.attention.attention.window =
        bt_layer_window(f, layer, !has_rope && bt_config_flag(f, "use_sliding_window"));
    return bt_transformer_block(g, c, layer, x, positions, &options);
}

static bt_prediction build(bt_graph *g, const bt_model_config *c, bt_value tokens,
                           bt_value positions)
{
    return bt_transformer(g, c, tokens, positions, (bt_transformer_parts){.block = block});
}

static void settle(bt_config *c)
{
    bt_transformer_settle(c);
    bt_check_per_layer(c, "no_rope_layers");
}

const bt_family bt_family_smollm3 = {
    sizeof(bt_family),
    "smollm3",
    build,
    .fields = {fields, bt_transformer_fields, bt_inert_fields},
    .settle = settle,
    .huggingface_class = "SmolLM3ForCausalLM",
    .weights = {bt_transformer_weights},
    BT_TRANSFORMER_HOOKS,
    .write_config = bt_transformer_write_config,
};
