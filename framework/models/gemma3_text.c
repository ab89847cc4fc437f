/* Gemma 3's text model: Gemma 2's block with QK norm, mostly sliding windows, and a RoPE base for
 * each layer type. */
#include <math.h>

#include "nn/rope_config.h"
#include "nn/transformer.h"
#include "nn/transformer_config.h"

static const bt_field fields[] = {
    {"hidden_size", .fallback = "2304"},
    {"intermediate_size", .fallback = "9216"},
    {"num_hidden_layers", .fallback = "26"},
    {"num_attention_heads", .fallback = "8"},
    {"num_key_value_heads", .fallback = "4"},
    {"head_dim", .fallback = "256"},
    {"tie_word_embeddings", .fallback = "true"},
    {"pad_token_id", .fallback = "0"},
    {"vocab_size", .fallback = "262208"},
    {"max_position_embeddings", .fallback = "131072"},
    {"rope_theta", .fallback = "1e6"},
    {"hidden_act", .fallback = "gelu_pytorch_tanh", .config_key = "hidden_activation"},
    BT_ATTENTION_BIAS_FIELD("false"),
    BT_SLIDING_WINDOW_FIELD("4096"),
    {"query_pre_attn_scalar", BT_FIELD_INTEGER, "256", "The scores are divided by its square root.",
     .least = 1, .most = 1 << 30},
    {"use_bidirectional_attention", BT_FIELD_FLAG, "false", .flags = BT_FIELD_ONLY_DEFAULT},
    {"sliding_window_pattern", BT_FIELD_INTEGER, "6", "Every so many layers has full attention.",
     .least = 1, .most = 1 << 30},
    BT_LAYER_TYPES_FIELD("by that key"),
    {"rope_local_base_freq", BT_FIELD_REAL, "10000", "The sliding layers' rope_theta.", .least = 1,
     .most = INFINITY},
    {"attn_logit_softcapping", BT_FIELD_REAL, .flags = BT_FIELD_ONLY_DEFAULT},
    {"final_logit_softcapping", BT_FIELD_REAL, NULL, "The soft cap of the logits.", 1e-30, INFINITY,
     .flags = BT_FIELD_NULLABLE},
    {0},
};

static bt_value block(bt_graph *g, const bt_model_config *c, int layer, bt_value x,
                      bt_value positions)
{
    int64_t window =
        bt_layer_window(c->fields, layer,
                        (layer + 1) % bt_config_integer(c->fields, "sliding_window_pattern") != 0);
    bt_block_options options = bt_block_options_of(
        c, bt_rope_of_layer_type(c->fields, (int)c->head.size, window > 0,
                                 bt_config_real(c->fields, "rope_local_base_freq")));
    options.attention.attention.window = window;
    options.attention.qk_norm = BT_QK_NORM_PER_HEAD;
    options.attention.head_norm = bt_zero_centred_norm;
    options.attention.attention.scale =
        1 / sqrt(bt_config_real(c->fields, "query_pre_attn_scalar"));
    options.norm = bt_zero_centred_norm;
    options.post_norm = true;
    return bt_transformer_block(g, c, layer, x, positions, &options);
}

static bt_prediction build(bt_graph *g, const bt_model_config *c, bt_value tokens,
                           bt_value positions)
{
    const bt_transformer_parts parts = {block, sqrt((double)c->embed.size),
                                        .final_norm = bt_zero_centred_norm};
    bt_cap_logits(g, bt_config_real(c->fields, "final_logit_softcapping"));
    return bt_transformer(g, c, tokens, positions, parts);
}

const bt_family bt_family_gemma3_text = {
    sizeof(bt_family),
    "gemma3_text",
    build,
    .fields = {fields, bt_transformer_fields, bt_inert_fields},
    .settle = bt_transformer_settle,
    .huggingface_class = "Gemma3ForCausalLM",
    .weights = {bt_post_norm_weights, bt_transformer_weights},
    BT_TRANSFORMER_HOOKS,
    .write_config = bt_write_config_by_layer_type,
};
