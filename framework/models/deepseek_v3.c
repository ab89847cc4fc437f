/* DeepSeek-V3 and R1: multi-head latent attention (MLA) with YaRN, and DeepSeek's MoE. */
#include <inttypes.h>
#include <string.h>

#include "nn/deepseek_moe.h"
#include "nn/latent_attention.h"
#include "nn/transformer_config.h"

static const bt_field fields[] = {
    {"vocab_size", .fallback = "129280"},
    {"hidden_size", .fallback = "7168"},
    {"intermediate_size", .fallback = "18432"},
    {"moe_intermediate_size", .fallback = "2048"},
    {"num_hidden_layers", .fallback = "61"},
    {"num_attention_heads", .fallback = "128"},
    {"max_position_embeddings", .fallback = "4096"},
    {"num_local_experts", .fallback = "256"},
    {"routed_scaling_factor", .fallback = "2.5"},
    {"n_group", .fallback = "8"},
    {"topk_group", .fallback = "4"},
    {"first_k_dense_replace", .fallback = "3"},
    {"q_lora_rank", BT_FIELD_INTEGER, "1536", "The size of the queries' latent; null for none.", 1,
     131072, .flags = BT_FIELD_NULLABLE},
    {"kv_lora_rank", BT_FIELD_INTEGER, "512", "The size of the keys' and values' latent.",
     .least = 1, .most = 131072},
    {"qk_nope_head_dim", BT_FIELD_INTEGER, "128", "The part of a query or key without RoPE.",
     .least = 2, .most = 254},
    {"qk_rope_head_dim", BT_FIELD_INTEGER, "64", "The part that RoPE rotates.", .least = 2,
     .most = 254},
    {"v_head_dim", BT_FIELD_INTEGER, "128", "The size of a value.", .least = 1, .most = 256},
    {"head_dim", BT_FIELD_INTEGER, NULL, "It is not chosen, but derived as in transformers.", 1,
     256, .derived = "qk_rope_head_dim"},
    {"rope_interleave", BT_FIELD_FLAG, "true", "Whether RoPE pairs neighbours, and not halves.",
     .flags = BT_FIELD_NULLABLE},
    BT_ATTENTION_BIAS_FIELD("false"),
    BT_INERT_FIELD("qk_head_dim"),
    {0},
};

/* YaRN's mscale_all_dim scales the whole of both queries and keys. */
static double score_scale(const bt_config *c)
{
    const bool scales = strcmp(bt_rope_type(c, "rope_parameters"), "default") != 0;
    const double mscale =
        scales ? bt_yarn_magnitude(bt_config_real(c, "rope_parameters.factor"),
                                   bt_config_real(c, "rope_parameters.mscale_all_dim"))
               : 1;
    return mscale * mscale /
           sqrt(bt_config_real(c, "qk_nope_head_dim") + bt_config_real(c, "qk_rope_head_dim"));
}

static bt_value block(bt_graph *g, const bt_model_config *c, int layer, bt_value x,
                      bt_value positions)
{
    bt_block_options options = bt_block_options_of(c, bt_rope_of(c));
    options.attention.rope.interleaved = bt_config_flag(c->fields, "rope_interleave");
    options.attention.attention.scale = score_scale(c->fields);
    options.token_mixer = bt_latent_attention;
    options.feed_forward = bt_deepseek_moe;
    return bt_transformer_block(g, c, layer, x, positions, &options);
}

static bt_prediction build(bt_graph *g, const bt_model_config *c, bt_value tokens,
                           bt_value positions)
{
    return bt_transformer(g, c, tokens, positions, (bt_transformer_parts){.block = block});
}

static void settle(bt_config *c)
{
    const int64_t plain = bt_config_integer(c, "qk_nope_head_dim");
    const int64_t rotary = bt_config_integer(c, "qk_rope_head_dim");
    if (plain % 2 || rotary % 2 || plain + rotary > 256)
        bt_config_refuse(c, rotary % 2 ? "qk_rope_head_dim" : "qk_nope_head_dim",
                         "the two parts of a query must be even, and together at most 256");
    if (bt_config_has(c, "num_key_value_heads") &&
        bt_config_integer(c, "num_key_value_heads") < bt_config_integer(c, "num_attention_heads"))
        bt_config_refuse(c, "num_key_value_heads", "MLA has no GQA; make this null");
    bt_config_copy(c, "num_key_value_heads", c, "num_attention_heads");
    bt_config_set(c, "head_dim", "%" PRId64, rotary);
    bt_deepseek_moe_settle(c);
}

static const bt_weight_rule weights[] = {
    {BT_IN_LAYER("attention.query", "self_attn.q_proj.*"), .output_dims = 3},
    {BT_IN_LAYER("attention.query_down", "self_attn.q_a_proj.*")},
    {BT_IN_LAYER("attention.query_down_norm", "self_attn.q_a_layernorm.*")},
    {BT_IN_LAYER("attention.query_up", "self_attn.q_b_proj.*"), .output_dims = 3},
    {BT_IN_LAYER("attention.kv_down", "self_attn.kv_a_proj_with_mqa.*")},
    {BT_IN_LAYER("attention.kv_down_norm", "self_attn.kv_a_layernorm.*")},
    {BT_IN_LAYER("attention.kv_up", "self_attn.kv_b_proj.*"), .output_dims = 3},
    {0},
};

const bt_family bt_family_deepseek_v3 = {
    sizeof(bt_family),
    "deepseek_v3",
    build,
    .fields = {fields, bt_deepseek_moe_fields, bt_transformer_fields, bt_inert_fields},
    .settle = settle,
    .huggingface_class = "DeepseekV3ForCausalLM",
    .weights = {weights, bt_deepseek_moe_weights, bt_moe_weights, bt_transformer_weights},
    BT_TRANSFORMER_HOOKS,
    .write_config = bt_transformer_write_config,
};
