/* gpt-oss: attention sinks, a sliding window in every other layer, YaRN, and experts with biases
 * and clamped SwiGLU. */
#include "nn/transformer.h"
#include "nn/transformer_config.h"

#define YARN                                                                                       \
    "{\"rope_type\": \"yarn\", \"factor\": 32.0, \"beta_fast\": 32.0, \"beta_slow\": 1.0, "        \
    "\"truncate\": false, \"original_max_position_embeddings\": 4096}"

static const double SWIGLU_LIMIT = 7;

static const bt_field fields[] = {
    {"vocab_size", .fallback = "201088"},
    {"hidden_size", .fallback = "2880"},
    {"num_hidden_layers", .fallback = "36"},
    {"num_attention_heads", .fallback = "64"},
    {"num_key_value_heads", .fallback = "8"},
    {"head_dim", .fallback = "64"},
    {"max_position_embeddings", .fallback = "131072"},
    {"rms_norm_eps", .fallback = "1e-5"},
    {"rope_theta", .fallback = "150000"},
    {"rope_parameters", .fallback = YARN},
    {"num_experts_per_tok", .fallback = "4"},
    {"intermediate_size", BT_FIELD_INTEGER, "2880", "The size of each expert.", 1, 1048576,
     .alias = "hidden"},
    BT_ROUTER_FIELDS,
    BT_ATTENTION_BIAS_FIELD("true"),
    BT_SLIDING_WINDOW_FIELD("128"),
    BT_LAYER_TYPES_FIELD("even layers slide"),
    {"swiglu_limit", BT_FIELD_REAL, "7", .flags = BT_FIELD_ONLY_DEFAULT}, /* as in transformers */
    BT_INERT_FIELD("experts_per_token"),
    BT_INERT_FIELD("initial_context_length"),
    {0},
};

static bt_value feed_forward(bt_graph *g, const bt_model_config *c, int layer, bt_value x)
{
    (void)layer;
    return bt_moe_with(g, c, x, c->ffn, (bt_moe_options){.biases = true, .limit = SWIGLU_LIMIT});
}

static bt_value block(bt_graph *g, const bt_model_config *c, int layer, bt_value x,
                      bt_value positions)
{
    bt_block_options options = bt_block_options_of(c, bt_rope_of(c));
    options.attention.sinks = true;
    options.attention.attention.window = bt_layer_window(c->fields, layer, layer % 2 == 0);
    options.feed_forward = feed_forward;
    return bt_transformer_block(g, c, layer, x, positions, &options);
}

static bt_prediction build(bt_graph *g, const bt_model_config *c, bt_value tokens,
                           bt_value positions)
{
    return bt_transformer(g, c, tokens, positions, (bt_transformer_parts){.block = block});
}

/* In this family's config.json a null rope_scaling means the default too. */
static void read_config(const bt_config *file, bt_config *config)
{
    if (!bt_config_has(config, "rope_parameters"))
        bt_config_set(config, "rope_parameters", YARN);
    bt_transformer_read_config(file, config);
}

/* gate_up_proj interleaves the gate and the up projection as we do. */
static const bt_weight_rule weights[] = {
    {BT_IN_LAYER("attention.sinks", "self_attn.sinks")},
    {BT_IN_LAYER("ffn.router", "mlp.router.*")},
    {BT_IN_LAYER("ffn.up", "mlp.experts.gate_up_proj"), .output_dims = 2, .transposed = true,
     .of_experts = true},
    {BT_IN_LAYER("ffn.down", "mlp.experts.down_proj"), .transposed = true, .of_experts = true},
    {BT_IN_LAYER("ffn.up.experts", "mlp.experts.gate_up_proj_bias"), .of_experts = true},
    {BT_IN_LAYER("ffn.down.experts", "mlp.experts.down_proj_bias"), .of_experts = true},
    {0},
};

const bt_family bt_family_gpt_oss = {
    sizeof(bt_family),
    "gpt_oss",
    build,
    .fields = {fields, bt_transformer_fields, bt_inert_fields},
    .settle = bt_transformer_settle,
    .huggingface_class = "GptOssForCausalLM",
    .weights = {weights, bt_transformer_weights},
    .weight_prefix = "model.",
    .read_config = read_config,
    .write_config = bt_transformer_write_config,
};
