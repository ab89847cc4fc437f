/* Llama: RoPE, GQA, RMSNorm and a SwiGLU MLP. */
#include <string.h>

#include "models/released.h"
#include "nn/rope_config.h"

static bt_value feed_forward(bt_graph *g, const bt_model_config *c, int layer, bt_value x)
{
    (void)layer;
    return c->experts.size > 0 ? bt_moe(g, c, x, c->ffn, (bt_routing_options){0})
                               : bt_mlp(g, c, x, c->ffn);
}

static bt_value block(bt_graph *g, const bt_model_config *c, int layer, bt_value x,
                      bt_value positions)
{
    const bt_config *f = c->fields;
    const int head_dim = (int)c->head.size;
    const bt_self_attention_options attention = {
        .qkv_bias = c->qkv_bias,
        .output_bias =
            bt_config_has(f, "attention_bias") ? bt_config_flag(f, "attention_bias") : c->bias,
        .qk_norm = c->qk_norm ? BT_QK_NORM_PER_HEAD : BT_QK_NORM_NONE,
        .rope = bt_config_has(f, "rope_parameters") ? bt_rope_of_config(f, head_dim)
                                                    : bt_rope_table_of(c->rope, head_dim),
        .attention = {BT_MASK_CAUSAL, .dropout = c->dropout,
                      .window = bt_layer_window(
                          f, layer, layer >= bt_config_integer(f, "max_window_layers"))},
    };
    const bt_block_options options = {attention, .feed_forward = feed_forward};
    return bt_transformer_block(g, c, layer, x, positions, &options);
}

bt_prediction bt_llama_build(bt_graph *g, const bt_model_config *c, bt_value tokens,
                             bt_value positions)
{
    return bt_transformer(g, c, tokens, positions,
                          (bt_transformer_parts){block, .trains_padding = true});
}

bt_prediction bt_llama(bt_graph *g, const bt_model_config *c, bt_value tokens, bt_value positions)
{
    const bt_model_config whole = bt_released_config(c);
    return bt_llama_build(g, &whole, tokens, positions);
}

void bt_llama_settle(bt_config *c)
{
    bt_set_default(c, "activation", "\"swiglu\"");
    bt_set_default(c, "bias", "false");
    bt_set_default(c, "tie_word_embeddings", "false");
    bt_released_settle(c, true);
    if (bt_config_has(c, "use_sliding_window") && !bt_config_flag(c, "use_sliding_window"))
        bt_config_set(c, "sliding_window", "null");
    bt_check_per_layer(c, "layer_types");
    if (bt_config_has(c, "rope_parameters") && bt_config_real(c, "rope_factor") != 1)
        bt_config_refuse(c, "rope_factor", "rope_parameters is set too; make this 1, or that null");
}

static void settle(bt_config *c)
{
    bt_llama_settle(c);
    bt_refuse_experts(c);
}

#define IN_CONFIG(key)                                                                             \
    {                                                                                              \
        key, .config_key = (key)                                                                   \
    }

const bt_field bt_llama_config_fields[] = {
    IN_CONFIG("vocab_size"),
    IN_CONFIG("max_position_embeddings"),
    IN_CONFIG("hidden_size"),
    IN_CONFIG("num_hidden_layers"),
    IN_CONFIG("num_attention_heads"),
    IN_CONFIG("num_key_value_heads"),
    IN_CONFIG("head_dim"),
    IN_CONFIG("intermediate_size"),
    IN_CONFIG("rms_norm_eps"),
    IN_CONFIG("tie_word_embeddings"),
    IN_CONFIG("rope_theta"),
    {"rope_parameters", .config_key = "rope_scaling"},
    {"hidden_act", BT_FIELD_WORD, "silu", .flags = BT_FIELD_ONLY_DEFAULT},
    {"rope_interleaved", BT_FIELD_FLAG, "false", .flags = BT_FIELD_ONLY_DEFAULT},
    {"partial_rotary_factor", BT_FIELD_REAL, "1", .flags = BT_FIELD_ONLY_DEFAULT},
    {"attention_dropout", BT_FIELD_REAL, "0",
     .flags = BT_FIELD_ONLY_DEFAULT | BT_FIELD_NOT_IN_CONFIG},
    {0},
};

/* Linear and Llama 3 scaling have keys of their own in the spec, which its user may replace. */
static void read_rope(bt_config *fields)
{
    static const char *const keys[][2] = {
        {"rope_factor", "rope_parameters.factor"},
        {"rope_low", "rope_parameters.low_freq_factor"},
        {"rope_high", "rope_parameters.high_freq_factor"},
        {"rope_context", "rope_parameters.original_max_position_embeddings"},
    };
    bt_rope_read_config(fields);
    const char *type = bt_rope_type(fields, "rope_parameters");
    size_t count = strcmp(type, "llama3") == 0 ? 4 : strcmp(type, "linear") == 0;
    for (size_t i = 0; i < count; i++)
        if (!bt_config_has(fields, "%s", keys[i][1]))
            return;
    for (size_t i = 0; i < count; i++)
        bt_config_copy(fields, keys[i][0], fields, keys[i][1]);
    if (count)
        bt_config_set(fields, "rope_parameters", "null");
}

void bt_llama_read_config(const bt_config *file, bt_config *fields)
{
    if (strcmp(bt_config_word(file, "hidden_act"), "swish") == 0)
        bt_config_set(fields, "hidden_act", "null");
    read_rope(fields);
    if (bt_config_real(file, "attention_dropout") != 0)
        bt_config_refuse(
            fields, "dropout",
            "attention_dropout is %g and other places drop 0, but one rate serves them "
            "all; choose it with model.dropout",
            bt_config_real(file, "attention_dropout"));
}

static void read_config(const bt_config *file, bt_config *fields)
{
    if (!bt_config_has(file, "rms_norm_eps"))
        bt_config_set(fields, "rms_norm_eps", "1e-6");
    if (bt_config_flag(file, "attention_bias") == bt_config_flag(file, "mlp_bias"))
        bt_config_set(fields, "attention_bias", "null");
    else
        bt_set_default(fields, "attention_bias", "false");
    bt_llama_read_config(file, fields);
}

static void write_rope(const bt_config *fields, bt_config *file)
{
    bool llama3 = bt_config_integer(fields, "rope_context") > 0;
    bt_rope_write_config(fields, file);
    if (bt_config_real(fields, "rope_factor") == 1)
        return;
    bt_config_set(file, "rope_parameters.rope_type", llama3 ? "\"llama3\"" : "\"linear\"");
    bt_config_copy(file, "rope_parameters.factor", fields, "rope_factor");
    if (llama3) {
        bt_config_copy(file, "rope_parameters.low_freq_factor", fields, "rope_low");
        bt_config_copy(file, "rope_parameters.high_freq_factor", fields, "rope_high");
        bt_config_copy(file, "rope_parameters.original_max_position_embeddings", fields,
                       "rope_context");
    }
    bt_config_copy(file, "rope_scaling", file, "rope_parameters");
}

void bt_llama_write_variant(const bt_config *fields, bt_config *file, bt_llama_variant variant)
{
    bool bias = bt_config_flag(fields, "bias"), qkv_bias = bt_config_flag(fields, "qkv_bias");
    bool output_bias = bt_config_has(fields, "attention_bias") ? !bias : bias;
    bool qkv_bias_alone = qkv_bias && !bias && !output_bias;
    const char *foreign = strcmp(bt_config_word(fields, "activation"), "swiglu") != 0 ? "activation"
                          : bt_config_flag(fields, "qk_norm") != variant.qk_norm      ? "qk_norm"
                          : qkv_bias_alone != variant.qkv_bias_alone                  ? "qkv_bias"
                          : bias && !variant.biases                                   ? "bias"
                          : output_bias && !variant.biases && !variant.qk_norm ? "attention_bias"
                          : bt_config_has(fields, "sliding_window") && !variant.windows
                              ? "sliding_window"
                              : NULL;
    if (foreign)
        bt_config_refuse(fields, foreign,
                         "no model of transformers has this with the other settings");
    /* Biases that the model lacks are exported as zeros. */
    if (variant.biases || variant.qk_norm)
        bt_config_set(file, "attention_bias", output_bias || qkv_bias ? "true" : "false");
    bt_config_set(file, "hidden_act", "\"silu\"");
    write_rope(fields, file);
}

static void write_config(const bt_config *fields, bt_config *file)
{
    bt_llama_write_variant(fields, file, (bt_llama_variant){.biases = true});
}

static const bt_field fields[] = {
    {"bias", .config_key = "mlp_bias"}, IN_CONFIG("attention_bias"), {0}};

#define LLAMA3 "vocab: 128256, heads: 32, kv_heads: 8, rope_base: 500000, "

static const bt_preset presets[] = {
    {"llama-1b", LLAMA3 "layers: 16, width: 2048, hidden: 8192, context: 2048, tied: true"},
    {"llama-8b", LLAMA3 "layers: 32, width: 4096, hidden: 14336, context: 8192"},
    {0},
};

const bt_family bt_family_llama = {
    sizeof(bt_family),
    "llama",
    BT_LLAMA_MEMBERS,
    .fields = {fields, bt_llama_config_fields, bt_released_fields, bt_inert_fields},
    .settle = settle,
    .presets = presets,
    .huggingface_class = "LlamaForCausalLM",
    .weights = {bt_transformer_weights},
    .read_config = read_config,
    .write_config = write_config,
};
