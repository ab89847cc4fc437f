/* OLMo 3: OLMo 2 with sliding windows in three layers of four, and RoPE by layer type. */
#include "nn/rope_config.h"
#include "nn/transformer.h"
#include "nn/transformer_config.h"

static const bt_field fields[] = {
    {"vocab_size", .fallback = "50304"},
    {"rms_norm_eps", .fallback = "1e-5"},
    {"pad_token_id", .fallback = "1"},
    {"rope_theta", .fallback = "500000"},
    BT_ATTENTION_BIAS_FIELD("false"),
    BT_SLIDING_WINDOW_FIELD("4096"),
    BT_LAYER_TYPES_FIELD("every fourth is full"),
    {0},
};

static bt_value block(bt_graph *g, const bt_model_config *c, int layer, bt_value x,
                      bt_value positions)
{
    int64_t window = bt_layer_window(c->fields, layer, (layer + 1) % 4 != 0);
    bt_block_options options = bt_block_options_of(
        c, bt_rope_of_layer_type(c->fields, (int)c->head.size, window > 0, c->rope.base));
    options.attention.attention.window = window;
    options.attention.qk_norm = BT_QK_NORM_ACROSS_HEADS;
    options.no_pre_norm = options.post_norm = true;
    return bt_transformer_block(g, c, layer, x, positions, &options);
}

static bt_prediction build(bt_graph *g, const bt_model_config *c, bt_value tokens,
                           bt_value positions)
{
    return bt_transformer(g, c, tokens, positions, (bt_transformer_parts){.block = block});
}

const bt_family bt_family_olmo3 = {
    sizeof(bt_family),
    "olmo3",
    build,
    .fields = {fields, bt_transformer_fields, bt_inert_fields},
    .settle = bt_transformer_settle,
    .huggingface_class = "Olmo3ForCausalLM",
    .weights = {bt_post_norm_weights, bt_transformer_weights},
    BT_TRANSFORMER_HOOKS,
    .write_config = bt_write_config_by_layer_type,
};
