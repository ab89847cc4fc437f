/* Granite: Llama with multipliers on the embedding, residuals, attention scores and logits. */
#include <math.h>

#include "nn/transformer.h"
#include "nn/transformer_config.h"

static const bt_field fields[] = {
    BT_ATTENTION_BIAS_FIELD("false"),
    {"mlp_bias", BT_FIELD_FLAG, "false", .help = "Whether the MLP has biases."},
    {"embedding_multiplier", BT_FIELD_REAL, "1", "Scales the embedding.", .least = 1e-30,
     .most = INFINITY},
    {"residual_multiplier", BT_FIELD_REAL, "1", "Scales each sublayer's output.", .least = 1e-30,
     .most = INFINITY},
    {"attention_multiplier", BT_FIELD_REAL, "1",
     "Scales the attention scores, in place of 1 / sqrt(head_dim).", .least = 1e-30,
     .most = INFINITY},
    {"logits_scaling", BT_FIELD_REAL, "1", "Divides the logits.", .least = 1e-30, .most = INFINITY},
    {0},
};

static bt_value block(bt_graph *g, const bt_model_config *c, int layer, bt_value x,
                      bt_value positions)
{
    bt_block_options options = bt_block_options_of(c, bt_rope_of(c));
    options.attention.attention.scale = bt_config_real(c->fields, "attention_multiplier");
    options.residual_scale = bt_config_real(c->fields, "residual_multiplier");
    return bt_transformer_block(g, c, layer, x, positions, &options);
}

static bt_prediction build(bt_graph *g, const bt_model_config *c, bt_value tokens,
                           bt_value positions)
{
    const bt_transformer_parts parts = {
        block, .embedding_scale = bt_config_real(c->fields, "embedding_multiplier")};
    bt_prediction p = bt_transformer(g, c, tokens, positions, parts);
    p.hidden = bt_times(g, p.hidden, 1 / bt_config_real(c->fields, "logits_scaling"));
    return p;
}

const bt_family bt_family_granite = {
    sizeof(bt_family),
    "granite",
    build,
    .fields = {fields, bt_transformer_fields, bt_inert_fields},
    .settle = bt_transformer_settle,
    .huggingface_class = "GraniteForCausalLM",
    .weights = {bt_transformer_weights},
    BT_TRANSFORMER_HOOKS,
    .write_config = bt_transformer_write_config,
};
