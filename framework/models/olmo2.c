/* OLMo 2: Llama with RMSNorm after each sublayer, and QK norm across all heads. */
#include "nn/transformer.h"
#include "nn/transformer_config.h"

static const bt_field fields[] = {
    {"vocab_size", .fallback = "50304"},
    {"rms_norm_eps", .fallback = "1e-5"},
    {"pad_token_id", .fallback = "1"},
    BT_ATTENTION_BIAS_FIELD("false"),
    {0},
};

static bt_value block(bt_graph *g, const bt_model_config *c, int layer, bt_value x,
                      bt_value positions)
{
    bt_block_options options = bt_block_options_of(c, bt_rope_of(c));
    options.attention.qk_norm = BT_QK_NORM_ACROSS_HEADS;
    options.no_pre_norm = options.post_norm = true;
    return bt_transformer_block(g, c, layer, x, positions, &options);
}

static bt_prediction build(bt_graph *g, const bt_model_config *c, bt_value tokens,
                           bt_value positions)
{
    return bt_transformer(g, c, tokens, positions, (bt_transformer_parts){.block = block});
}

const bt_family bt_family_olmo2 = {
    sizeof(bt_family),
    "olmo2",
    build,
    .fields = {fields, bt_transformer_fields, bt_inert_fields},
    .settle = bt_transformer_settle,
    .huggingface_class = "Olmo2ForCausalLM",
    .weights = {bt_post_norm_weights, bt_transformer_weights},
    BT_TRANSFORMER_HOOKS,
    .write_config = bt_transformer_write_config,
};
