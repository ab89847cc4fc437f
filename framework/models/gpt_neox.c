/* GPT-NeoX and Pythia: LayerNorm, partial RoPE, a plain MLP, and a parallel residual. */
#include <string.h>

#include "nn/transformer.h"
#include "nn/transformer_config.h"

static const bt_field fields[] = {
    {"vocab_size", .fallback = "50432"},
    {"hidden_size", .fallback = "6144"},
    {"num_hidden_layers", .fallback = "44"},
    {"num_attention_heads", .fallback = "64"},
    {"intermediate_size", .fallback = "24576"},
    {"hidden_act", .fallback = "gelu"},
    {"rms_norm_eps", .fallback = "1e-5", .config_key = "layer_norm_eps"},
    {"rope_theta", .config_key = "rotary_emb_base"},
    {"dropout", .config_key = "hidden_dropout"},
    {"num_key_value_heads", .flags = BT_FIELD_NOT_IN_CONFIG},
    {"head_dim", .flags = BT_FIELD_NOT_IN_CONFIG},
    {"partial_rotary_factor", BT_FIELD_REAL, "0.25",
     "The share of a head that RoPE rotates. Also `rotary_pct`.", 0, 1, .config_key = "rotary_pct"},
    BT_ATTENTION_BIAS_FIELD("true"),
    {"use_parallel_residual", BT_FIELD_FLAG, "true",
     .help = "Whether attention and the MLP read the same input."},
    {0},
};

static bt_value layer_norm(bt_graph *g, const bt_model_config *c, const char *name, bt_value x)
{
    return bt_layer_norm_layer(g, name, x, c->norm_epsilon, true);
}

static bt_value block(bt_graph *g, const bt_model_config *c, int layer, bt_value x,
                      bt_value positions)
{
    (void)layer;
    bt_self_attention_options options = bt_block_options_of(c, bt_rope_of(c)).attention;
    options.attention.dropout = bt_config_real(c->fields, "attention_dropout");
    bt_scope_begin(g, "attention");
    bt_value h = bt_self_attention(g, c, layer_norm(g, c, "norm", x), positions, &options);
    bt_value attended = bt_add(g, x, bt_dropout(g, "dropout", h, c->dropout));
    bt_scope_end(g);

    bt_scope_begin(g, "ffn");
    h = layer_norm(g, c, "norm", bt_config_flag(c->fields, "use_parallel_residual") ? x : attended);
    h = bt_dropout(g, "dropout", bt_mlp(g, c, h, c->ffn), c->dropout);
    bt_scope_end(g);
    return bt_add(g, attended, h);
}

static bt_prediction build(bt_graph *g, const bt_model_config *c, bt_value tokens,
                           bt_value positions)
{
    bt_model_config plain = *c; /* its MLP has biases, and no gate */
    plain.bias = true;
    plain.activation = c->activation == BT_GEGLU ? BT_GELU : BT_GELU_TANH;
    const bt_transformer_parts parts = {block, .trains_padding = true, .drops_embedding = true,
                                        .final_norm = layer_norm};
    return bt_transformer(g, &plain, tokens, positions, parts);
}

static void settle(bt_config *c)
{
    bt_transformer_settle(c);
    int64_t heads = bt_config_integer(c, "num_attention_heads");
    if (bt_config_integer(c, "num_key_value_heads") != heads ||
        bt_config_integer(c, "head_dim") * heads != bt_config_integer(c, "hidden_size"))
        bt_config_refuse(c, "num_attention_heads",
                         "gpt_neox has no GQA and no head_dim of its own; leave those out");
    if (strncmp(bt_config_word(c, "hidden_act"), "gelu", strlen("gelu")) != 0)
        bt_config_refuse(c, "hidden_act", "for gpt_neox only the forms of gelu are implemented");
}

#define IN_LAYER(ours, theirs) .parameter = "layer.#." ours, .tensor = "gpt_neox.layers.#." theirs

/* query_key_value interleaves each head's rows as we do. */
static const bt_weight_rule weights[] = {
    {"tokens", .tensor = "gpt_neox.embed_in.*"},
    {IN_LAYER("attention.norm", "input_layernorm.*")},
    {IN_LAYER("attention.qkv", "attention.query_key_value.*"), .output_dims = 3},
    {IN_LAYER("attention.output", "attention.dense.*")},
    {IN_LAYER("ffn.norm", "post_attention_layernorm.*")},
    {IN_LAYER("ffn.up", "mlp.dense_h_to_4h.*")},
    {IN_LAYER("ffn.down", "mlp.dense_4h_to_h.*")},
    {"norm", .tensor = "gpt_neox.final_layer_norm.*"},
    {"head", .tensor = "embed_out.*"},
    {"head", .tensor = "lm_head.*", .alternative = true},
    {0},
};

const bt_family bt_family_gpt_neox = {
    sizeof(bt_family),
    "gpt_neox",
    build,
    .fields = {fields, bt_transformer_fields, bt_inert_fields},
    .settle = settle,
    .huggingface_class = "GPTNeoXForCausalLM",
    .weights = {weights},
    .weight_prefix = "gpt_neox.",
    .ignored_tensors = "*.attention.@(bias|masked_bias|rotary_emb.inv_freq)",
    .read_config = bt_transformer_read_config,
    .write_config = bt_transformer_write_config,
};
