/* GLM-4.5 to 4.7: DeepSeek-V3's MoE, with GQA, partial RoPE and optional QK norm. */
#include "nn/deepseek_moe.h"
#include "nn/transformer_config.h"

static const bt_field fields[] = {
    {"vocab_size", .fallback = "151552"},
    {"intermediate_size", .fallback = "10944"},
    {"num_hidden_layers", .fallback = "46"},
    {"num_attention_heads", .fallback = "96"},
    {"num_key_value_heads", .fallback = "8"},
    {"max_position_embeddings", .fallback = "131072"},
    {"rms_norm_eps", .fallback = "1e-5"},
    BT_PARTIAL_ROPE_FIELD("0.5"),
    {"attention_bias", BT_FIELD_FLAG, "false",
     .help = "Whether queries, keys and values have biases."},
    {"use_qk_norm", BT_FIELD_FLAG, "false", .help = "Whether queries and keys are normed."},
    {0},
};

static bt_value block(bt_graph *g, const bt_model_config *c, int layer, bt_value x,
                      bt_value positions)
{
    bt_block_options options = bt_block_options_of(c, bt_rope_of(c));
    options.attention.output_bias = false;
    if (bt_config_flag(c->fields, "use_qk_norm"))
        options.attention.qk_norm = BT_QK_NORM_PER_HEAD;
    options.feed_forward = bt_deepseek_moe;
    return bt_transformer_block(g, c, layer, x, positions, &options);
}

static bt_prediction build(bt_graph *g, const bt_model_config *c, bt_value tokens,
                           bt_value positions)
{
    return bt_transformer(g, c, tokens, positions, (bt_transformer_parts){.block = block});
}

const bt_family bt_family_glm4_moe = {
    sizeof(bt_family),
    "glm4_moe",
    build,
    .fields = {fields, bt_deepseek_moe_fields, bt_transformer_fields, bt_inert_fields},
    .settle = bt_deepseek_moe_settle,
    .huggingface_class = "Glm4MoeForCausalLM",
    .weights = {bt_deepseek_moe_weights, bt_moe_weights, bt_transformer_weights},
    BT_TRANSFORMER_HOOKS,
    .write_config = bt_transformer_write_config,
};
