/* Gemma 2: four (1 + w) norms a block, GeGLU, alternating windows, and soft caps on the attention
 * scores and the logits. */
#include <math.h>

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
    {"vocab_size", .fallback = "256000"},
    {"max_position_embeddings", .fallback = "8192"},
    {"hidden_act", .fallback = "gelu_pytorch_tanh", .config_key = "hidden_activation"},
    BT_ATTENTION_BIAS_FIELD("false"),
    BT_SLIDING_WINDOW_FIELD("4096"),
    {"query_pre_attn_scalar", BT_FIELD_INTEGER, "256", "The scores are divided by its square root.",
     .least = 1, .most = 1 << 30},
    {"use_bidirectional_attention", BT_FIELD_FLAG, "false", .flags = BT_FIELD_ONLY_DEFAULT},
    BT_LAYER_TYPES_FIELD("every second is full"),
    {"attn_logit_softcapping", BT_FIELD_REAL, "50", "The soft cap of the attention scores.", 1e-30,
     INFINITY, .flags = BT_FIELD_NULLABLE},
    {"final_logit_softcapping", BT_FIELD_REAL, "30", "The soft cap of the logits.", 1e-30, INFINITY,
     .flags = BT_FIELD_NULLABLE},
    {0},
};

static bt_value block(bt_graph *g, const bt_model_config *c, int layer, bt_value x,
                      bt_value positions)
{
    bt_block_options options = bt_block_options_of(c, bt_rope_of(c));
    options.attention.attention.window = bt_layer_window(c->fields, layer, layer % 2 == 0);
    options.attention.attention.soft_cap = bt_config_real(c->fields, "attn_logit_softcapping");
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

const bt_family bt_family_gemma2 = {
    sizeof(bt_family),
    "gemma2",
    build,
    .fields = {fields, bt_transformer_fields, bt_inert_fields},
    .settle = bt_transformer_settle,
    .huggingface_class = "Gemma2ForCausalLM",
    .weights = {bt_post_norm_weights, bt_transformer_weights},
    BT_TRANSFORMER_HOOKS,
    .write_config = bt_transformer_write_config,
};
