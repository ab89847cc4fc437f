/* Phi-3 and Phi-4: Llama with fused weights, LongRoPE, and optional partial RoPE and window. */
#include <string.h>

#include "nn/transformer.h"
#include "nn/transformer_config.h"

static const bt_field fields[] = {
    {"vocab_size", .fallback = "32064"},
    {"hidden_size", .fallback = "3072"},
    {"intermediate_size", .fallback = "8192"},
    {"max_position_embeddings", .fallback = "4096"},
    {"rms_norm_eps", .fallback = "1e-5"},
    {"pad_token_id", .fallback = "32000"},
    {"dropout", .config_key = "resid_pdrop"},
    {"rope_parameters", BT_FIELD_MAPPING, NULL,
     "RoPE scaling, with a rope_type of longrope. Also `rope_scaling`.", .flags = BT_FIELD_NULLABLE,
     .config_key = "rope_scaling"},
    {"original_max_position_embeddings", BT_FIELD_INTEGER, "4096",
     "A longer document takes LongRoPE's long_factor.", .least = 2, .most = 16777215},
    BT_PARTIAL_ROPE_FIELD("1"),
    BT_SLIDING_WINDOW_FIELD(NULL),
    BT_INERT_FIELD("embd_pdrop"), /* which transformers never applies */
    {0},
};

/* The first Phi-3 configs call it su, or yarn. */
static bool has_longrope(const bt_config *c)
{
    const char *type = bt_rope_type(c, "rope_parameters");
    return strcmp(type, "longrope") == 0 || strcmp(type, "su") == 0 || strcmp(type, "yarn") == 0;
}

static bt_value block(bt_graph *g, const bt_model_config *c, int layer, bt_value x,
                      bt_value positions)
{
    const bool scaled = has_longrope(c->fields);
    const bt_longrope longrope =
        scaled ? bt_longrope_of_config(c->fields, (int)c->head.size) : (bt_longrope){0};
    bt_block_options options = bt_block_options_of(c, scaled ? longrope.within : bt_rope_of(c));
    options.attention.longrope = scaled ? &longrope : NULL;
    options.attention.attention.window = bt_layer_window(c->fields, layer, true);
    options.attention.attention.dropout = bt_config_real(c->fields, "attention_dropout");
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
    const char *type = bt_rope_type(c, "rope_parameters");
    if (!has_longrope(c) && strcmp(type, "default") != 0)
        bt_config_refuse(c, "rope_parameters",
                         "phi3 has no rope_type %.40s; use default or longrope", type);
}

static const bt_weight_rule weights[] = {
    {BT_IN_LAYER("attention.qkv", "self_attn.qkv_proj.*"), BT_QKV_ROWS},
    {BT_IN_LAYER("ffn.up", "mlp.gate_up_proj.*"), BT_GATE_UP_ROWS},
    {0},
};

const bt_family bt_family_phi3 = {
    sizeof(bt_family),
    "phi3",
    build,
    .fields = {fields, bt_transformer_fields, bt_inert_fields},
    .settle = settle,
    .huggingface_class = "Phi3ForCausalLM",
    .weights = {weights, bt_transformer_weights},
    BT_TRANSFORMER_HOOKS,
    .write_config = bt_transformer_write_config,
};
