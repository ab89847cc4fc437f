/* Qwen3.5's dense text model: Gated DeltaNet in most layers, and gated attention in the others. On
 * text, its multimodal RoPE is plain RoPE. */
#include "nn/hybrid.h"

static const bt_field fields[] = {
    {"vocab_size", .fallback = "248320"},
    {"intermediate_size", .fallback = "12288"},
    {"num_key_value_heads", .fallback = "4"},
    {0},
};

static bt_value block(bt_graph *g, const bt_model_config *c, int layer, bt_value x,
                      bt_value positions)
{
    const bt_block_options options = bt_hybrid_block_options(c, layer, bt_hybrid_deltanet);
    return bt_transformer_block(g, c, layer, x, positions, &options);
}

static bt_prediction build(bt_graph *g, const bt_model_config *c, bt_value tokens,
                           bt_value positions)
{
    const bt_transformer_parts parts = {block, .final_norm = bt_zero_centred_norm};
    return bt_transformer(g, c, tokens, positions, parts);
}

const bt_family bt_family_qwen3_5_text = {
    sizeof(bt_family),
    "qwen3_5_text",
    build,
    .fields = {fields, bt_hybrid_fields, bt_transformer_fields, bt_inert_fields},
    .settle = bt_hybrid_settle,
    .huggingface_class = "Qwen3_5ForCausalLM",
    .weights = {bt_hybrid_weights, bt_transformer_weights},
    BT_TRANSFORMER_HOOKS,
    .write_config = bt_transformer_write_config,
};
