#include "nn/hybrid.h"

#include <inttypes.h>
#include <string.h>

#include "nn/gated_attention.h"
#include "nn/gated_deltanet.h"

const bt_field bt_hybrid_fields[] = {
    {"num_attention_heads", .fallback = "16"},
    {"head_dim", .fallback = "256"},
    {"max_position_embeddings", .fallback = "32768"},
    {"hidden_act", BT_FIELD_WORD, "silu",
     "The activation of the MLP's gate and of the convolution.",
     .choices = BT_ONE_OF("silu", "swish")},
    BT_PARTIAL_ROPE_FIELD("0.25"),
    BT_ATTENTION_BIAS_FIELD("false"),
    {"attn_output_gate", BT_FIELD_FLAG, "true", .flags = BT_FIELD_ONLY_DEFAULT},
    {"full_attention_interval", BT_FIELD_INTEGER, "4",
     "Every so many layers has attention, and the others Gated DeltaNet.", .least = 1,
     .most = 1 << 30},
    {"layer_types", BT_FIELD_WORD, NULL, "Each layer's kind; linear_attention is Gated DeltaNet.",
     .choices = BT_ONE_OF("linear_attention", "full_attention"),
     .flags = BT_FIELD_LIST | BT_FIELD_NULLABLE, .derived = "by that key"},
    {"linear_num_key_heads", BT_FIELD_INTEGER, "16", "Gated DeltaNet's query and key heads.",
     .least = 1, .most = 1024},
    {"linear_num_value_heads", BT_FIELD_INTEGER, "32", "Its value heads, a multiple of those.",
     .least = 1, .most = 1024},
    {"linear_key_head_dim", BT_FIELD_INTEGER, "128", "The size of its queries and keys.",
     .least = 1, .most = 256},
    {"linear_value_head_dim", BT_FIELD_INTEGER, "128", "The size of its values.", .least = 1,
     .most = 256},
    {"linear_conv_kernel_dim", BT_FIELD_INTEGER, "4", "The taps of its convolution.", .least = 1,
     .most = 8},
    {0},
};

void bt_hybrid_settle(bt_config *c)
{
    bt_transformer_settle(c);
    int64_t keys = bt_config_integer(c, "linear_num_key_heads");
    int64_t values = bt_config_integer(c, "linear_num_value_heads");
    if (keys > 0 && values % keys != 0)
        bt_config_refuse(c, "linear_num_key_heads",
                         "%" PRId64 " must divide the %" PRId64 " of linear_num_value_heads", keys,
                         values);
}

static bt_value deltanet(bt_graph *g, const bt_model_config *c, bt_value x, bool fused_gate)
{
    const bt_deltanet_options options = {
        .key_heads = bt_config_integer(c->fields, "linear_num_key_heads"),
        .value_heads = bt_config_integer(c->fields, "linear_num_value_heads"),
        .key_dim = bt_config_integer(c->fields, "linear_key_head_dim"),
        .value_dim = bt_config_integer(c->fields, "linear_value_head_dim"),
        .conv_taps = bt_config_integer(c->fields, "linear_conv_kernel_dim"),
        .fused_gate = fused_gate,
    };
    bt_scope_begin(g, "deltanet");
    x = bt_gated_deltanet(g, c, x, &options);
    bt_scope_end(g);
    return x;
}

bt_value bt_hybrid_deltanet(bt_graph *g, const bt_model_config *c, bt_value x, bt_value positions,
                            const bt_self_attention_options *options)
{
    (void)positions, (void)options;
    return deltanet(g, c, x, false);
}

bt_value bt_hybrid_fused_deltanet(bt_graph *g, const bt_model_config *c, bt_value x,
                                  bt_value positions, const bt_self_attention_options *options)
{
    (void)positions, (void)options;
    return deltanet(g, c, x, true);
}

static bool has_attention(const bt_config *c, int layer)
{
    if (bt_config_has(c, "layer_types"))
        return strcmp(bt_config_word(c, "layer_types.%d", layer), "full_attention") == 0;
    return (layer + 1) % bt_config_integer(c, "full_attention_interval") == 0;
}

bt_block_options bt_hybrid_block_options(const bt_model_config *c, int layer,
                                         bt_token_mixer *linear)
{
    const bool attends = has_attention(c->fields, layer);
    bt_block_options options = bt_block_options_of(c, attends ? bt_rope_of(c) : (bt_rope_table){0});
    options.token_mixer = attends ? bt_gated_attention : linear;
    options.attention.qk_norm = BT_QK_NORM_PER_HEAD;
    options.attention.head_norm = options.norm = bt_zero_centred_norm;
    return options;
}

#define IN_DELTANET(ours, theirs) BT_IN_LAYER("attention.deltanet." ours, "linear_attn." theirs)

/* The tensor has all heads' queries, then their keys, and then their values. */
#define BY_KIND                                                                                    \
    .output_dims = 2, .ranges = {{0, 1}, {1, 2}, {2, 0}}, .range_unit = "linear_key_head_dim"

const bt_weight_rule bt_hybrid_weights[] = {
    {IN_DELTANET("qkv", "in_proj_qkv.*"), BY_KIND},
    {IN_DELTANET("z", "in_proj_z.*"), .output_dims = 2},
    {IN_DELTANET("ba", "in_proj_b.*"), .output_dims = 3, .ranges = {{0, 1}}},
    {IN_DELTANET("ba", "in_proj_a.*"), .output_dims = 3, .ranges = {{1, 2}}},
    {IN_DELTANET("conv", "conv1d.*"), BY_KIND, .depthwise = true},
    {IN_DELTANET("log_rate", "A_log")},
    {IN_DELTANET("time_step", "dt_bias")},
    {IN_DELTANET("output_norm", "norm.*")},
    {IN_DELTANET("output", "out_proj.*")},
    {0},
};
