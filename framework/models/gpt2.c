/* GPT-2: learned positions, LayerNorm, and a GELU MLP. */
#include <math.h>
#include <string.h>

#include "models/released.h"

/* Layers that write to the residual stream start smaller, so that its variance does not grow
 * with depth. */
static bt_linear_options residual(const bt_model_config *c)
{
    return (bt_linear_options){c->init_std / sqrt(2.0 * c->layers), c->bias};
}

static bt_value attend(bt_graph *g, const bt_model_config *c, bt_value x)
{
    bt_scope_begin(g, "attention");
    x = bt_layer_norm_layer(g, "norm", x, c->norm_epsilon, c->bias);
    x = bt_linear(g, "qkv", x, BT_DIMS(c->kv_heads, c->qkv, c->head),
                  (bt_linear_options){c->init_std, c->qkv_bias});
    x = bt_attention(g, x, BT_MASK_CAUSAL, c->dropout);
    x = bt_linear(g, "output", x, BT_DIMS(c->embed), residual(c));
    x = bt_dropout(g, "dropout", x, c->dropout);
    bt_scope_end(g);
    return x;
}

static bt_value feed_forward(bt_graph *g, const bt_model_config *c, bt_value x)
{
    bt_scope_begin(g, "ffn");
    x = bt_layer_norm_layer(g, "norm", x, c->norm_epsilon, c->bias);
    x = bt_activated_linear(g, "up", x, c->ffn, c->activation,
                            (bt_linear_options){c->init_std, c->bias});
    x = bt_linear(g, "down", x, BT_DIMS(c->embed), residual(c));
    x = bt_dropout(g, "dropout", x, c->dropout);
    bt_scope_end(g);
    return x;
}

static bt_prediction build(bt_graph *g, const bt_model_config *c, bt_value tokens,
                           bt_value positions)
{
    bt_value embedding = bt_table(g, "tokens", c->vocab, c->embed, c->init_std);
    bt_value position_embedding = bt_table(g, "positions", c->context, c->embed, c->init_std);
    bt_value x = bt_embedding(g, embedding, tokens);
    x = bt_add(g, x, bt_embedding(g, position_embedding, positions));
    x = bt_dropout(g, "dropout", x, c->dropout);
    for (int layer = 0; layer < c->layers; layer++) {
        bt_block_begin(g, "layer", layer);
        x = bt_add(g, x, attend(g, c, x));
        x = bt_add(g, x, feed_forward(g, c, x));
        bt_scope_end(g);
    }
    x = bt_layer_norm_layer(g, "norm", x, c->norm_epsilon, c->bias);
    return (bt_prediction){x, c->tied ? embedding
                                      : bt_table(g, "head", c->vocab, c->embed, c->init_std)};
}

bt_prediction bt_gpt2(bt_graph *g, const bt_model_config *c, bt_value tokens, bt_value positions)
{
    const bt_model_config whole = bt_released_config(c);
    return build(g, &whole, tokens, positions);
}

static const bt_field fields[] = {
    {"vocab_size", .config_key = "vocab_size"},
    {"max_position_embeddings", .config_key = "n_positions"},
    {"hidden_size", .config_key = "n_embd"},
    {"num_hidden_layers", .config_key = "n_layer"},
    {"num_attention_heads", .config_key = "n_head"},
    {"intermediate_size", .config_key = "n_inner"},
    {"rms_norm_eps", .config_key = "layer_norm_epsilon"},
    {"dropout", .config_key = "resid_pdrop"},
    {"activation", .fallback = "gelu_tanh"},
    {"bias", .fallback = "true"},
    {"tie_word_embeddings", .fallback = "true", .config_key = "tie_word_embeddings"},
    {"scale_attn_weights", BT_FIELD_FLAG, "true", .flags = BT_FIELD_ONLY_DEFAULT},
    {"scale_attn_by_inverse_layer_idx", BT_FIELD_FLAG, "false", .flags = BT_FIELD_ONLY_DEFAULT},
    {0},
};

#define SIZES "vocab: 50257, context: 1024, "

static const bt_preset presets[] = {
    {"gpt2-tiny", "vocab: 512, context: 256, layers: 4, width: 256, heads: 4"},
    {"gpt2-124m", SIZES "layers: 12, width: 768, heads: 12"},
    {"gpt2-355m", SIZES "layers: 24, width: 1024, heads: 16"},
    {"gpt2-774m", SIZES "layers: 36, width: 1280, heads: 20"},
    {"gpt2-1558m", SIZES "layers: 48, width: 1600, heads: 25"},
    {0},
};

static void settle(bt_config *c)
{
    bt_refuse_experts(c);
    bt_released_settle(c, false);
}

#define IN_LAYER(ours, theirs) .parameter = "layer.#." ours, .tensor = "transformer.h.#." theirs

static const bt_weight_rule weights[] = {
    {"tokens", .tensor = "transformer.wte.*"},
    {"positions", .tensor = "transformer.wpe.*"},
    {IN_LAYER("attention.norm", "ln_1.*")},
    {IN_LAYER("attention.qkv", "attn.c_attn.*"), BT_QKV_ROWS, .transposed = true},
    {IN_LAYER("attention.output", "attn.c_proj.*"), .transposed = true},
    {IN_LAYER("ffn.norm", "ln_2.*")},
    {IN_LAYER("ffn.up", "mlp.c_fc.*"), .transposed = true},
    {IN_LAYER("ffn.down", "mlp.c_proj.*"), .transposed = true},
    {"norm", .tensor = "transformer.ln_f.*"},
    {"head", .tensor = "lm_head.*"},
    {0},
};

/* transformers' name, and ours. The first of ours is the one that is written. */
static const char *const activations[][2] = {
    {"gelu_new", "gelu_tanh"},  {"gelu_pytorch_tanh", "gelu_tanh"},
    {"gelu_fast", "gelu_tanh"}, {"gelu", "gelu"},
    {"relu", "relu"},           {NULL, NULL}};

static const char *translate(const char *name, int from)
{
    size_t i = 0;
    while (activations[i][from] && strcmp(activations[i][from], name) != 0)
        i++;
    return activations[i][!from];
}

static const char *const other_dropouts[] = {"embd_pdrop", "attn_pdrop"};

static void read_config(const bt_config *file, bt_config *c)
{
    static const char *const defaults[][2] = {{"max_position_embeddings", "1024"},
                                              {"hidden_size", "768"},
                                              {"num_hidden_layers", "12"},
                                              {"num_attention_heads", "12"}};
    for (size_t i = 0; i < sizeof defaults / sizeof *defaults; i++)
        bt_set_default(c, defaults[i][0], defaults[i][1]);
    if (!bt_config_has(file, "vocab_size"))
        bt_config_set(c, "vocab_size", "50257");
    const char *activation = bt_config_word(file, "activation_function");
    if (translate(activation, 0))
        bt_config_set(c, "activation", "\"%s\"", translate(activation, 0));
    else if (*activation)
        bt_config_refuse(file, "activation_function",
                         "%.40s is not implemented; use gelu_new, gelu or relu", activation);
    double rate = bt_config_has(file, "resid_pdrop") ? bt_config_real(file, "resid_pdrop") : 0.1;
    bt_config_set(c, "dropout", "%.17e", rate);
    for (int i = 0; i < 2; i++) {
        const char *key = other_dropouts[i];
        double other = bt_config_has(file, "%s", key) ? bt_config_real(file, "%s", key) : 0.1;
        if (other != rate)
            bt_config_refuse(c, "dropout",
                             "%s is %g and other places drop %g, but one rate serves them all; "
                             "choose it with model.dropout",
                             key, other, rate);
    }
}

static void write_config(const bt_config *c, bt_config *file)
{
    const char *activation = translate(bt_config_word(c, "activation"), 1);
    int64_t heads = bt_config_integer(c, "num_attention_heads");
    if (!activation)
        bt_config_refuse(c, "activation", "transformers has no gpt2 model with swiglu");
    if (bt_config_integer(c, "num_key_value_heads") != heads ||
        bt_config_integer(c, "head_dim") * heads != bt_config_integer(c, "hidden_size"))
        bt_config_refuse(c, "kv_heads",
                         "transformers has no gpt2 model with a model.kv_heads or "
                         "model.head_width of its own");
    bt_config_set(file, "activation_function", "\"%s\"", activation ? activation : "");
    for (int i = 0; i < 2; i++)
        bt_config_copy(file, other_dropouts[i], c, "dropout");
}

const bt_family bt_family_gpt2 = {
    sizeof(bt_family),
    "gpt2",
    build,
    .fields = {fields, bt_released_fields, bt_inert_fields},
    .settle = settle,
    .presets = presets,
    .huggingface_class = "GPT2LMHeadModel",
    .weights = {weights},
    .weight_prefix = "transformer.",
    .ignored_tensors = "*.attn.@(bias|masked_bias)",
    .read_config = read_config,
    .write_config = write_config,
};
