#include "spec/pretrained.h"

#include <stdlib.h>
#include <string.h>

#include "base/files.h"
#include "base/json.h"

enum { GPT2 = 1, LLAMA = 2, QWEN2 = 4, QWEN3 = 8, MIXTRAL = 16 };
enum { QWEN = QWEN2 | QWEN3, ROTARY = LLAMA | QWEN | MIXTRAL, ANY = GPT2 | ROTARY };

static const struct {
    const char *name;
    unsigned type;
} types[] = {
    {"gpt2", GPT2}, {"llama", LLAMA}, {"qwen2", QWEN2}, {"qwen3", QWEN3}, {"mixtral", MIXTRAL}};

/* A key takes the field's value, or else transformers' default. The first row that gives a value
 * prevails. */
static const struct {
    unsigned types;
    const char *key, *field, *fallback;
} inherited[] = {
    {GPT2, "model.arch", .fallback = "gpt2"},
    {GPT2, "model.vocab", "vocab_size", "50257"},
    {GPT2, "model.context", "n_positions", "1024"},
    {GPT2, "model.width", "n_embd", "768"},
    {GPT2, "model.layers", "n_layer", "12"},
    {GPT2, "model.heads", "n_head", "12"},
    {GPT2, "model.hidden", .field = "n_inner"},
    {GPT2, "model.norm_eps", "layer_norm_epsilon", "1e-5"},
    {GPT2, "model.dropout", "resid_pdrop", "0.1"},
    {GPT2, "model.tied", "tie_word_embeddings", "true"},

    {LLAMA | QWEN, "model.arch", .fallback = "llama"},
    {MIXTRAL, "model.arch", .fallback = "moe"},
    {ROTARY, "model.vocab", .field = "vocab_size"},
    {ROTARY, "model.context", .field = "max_position_embeddings"},
    {ROTARY, "model.width", .field = "hidden_size"},
    {ROTARY, "model.layers", .field = "num_hidden_layers"},
    {ROTARY, "model.heads", .field = "num_attention_heads"},
    {ROTARY, "model.kv_heads", .field = "num_key_value_heads"},
    {ROTARY, "model.hidden", .field = "intermediate_size"},
    {QWEN3, "model.head_width", "head_dim", "128"},
    {ROTARY, "model.head_width", .field = "head_dim"},
    {MIXTRAL, "model.norm_eps", "rms_norm_eps", "1e-5"},
    {ROTARY, "model.norm_eps", "rms_norm_eps", "1e-6"},
    {ROTARY, "model.tied", "tie_word_embeddings", "false"},
    {LLAMA, "model.bias", .field = "mlp_bias"},
    {QWEN2, "model.qkv_bias", .fallback = "true"},
    {QWEN3, "model.qk_norm", .fallback = "true"},
    {MIXTRAL, "model.kv_heads", .fallback = "8"},
    {MIXTRAL, "model.experts", "num_local_experts", "8"},
    {MIXTRAL, "model.top_k", "num_experts_per_tok", "2"},
    {MIXTRAL, "model.router_loss", "router_aux_loss_coef", "0.001"},
    {ROTARY, "model.rope_base", .field = "rope_theta"},
    {MIXTRAL, "model.rope_base", .fallback = "1e6"},
};

/* Settings of which we implement one value, besides null. */
static const struct {
    unsigned types;
    const char *field, *value;
} fixed[] = {
    {ANY, "quantization_config", "null"},
    {ANY, "add_cross_attention", "false"},
    {ANY, "is_causal", "true"},
    {ANY, "pruned_heads", "{}"},
    {GPT2, "scale_attn_weights", "true"},
    {GPT2, "scale_attn_by_inverse_layer_idx", "false"},
    {ROTARY, "rope_interleaved", "false"},
    {ROTARY, "partial_rotary_factor", "1"},
    {QWEN, "use_sliding_window", "false"},
    {QWEN3, "attention_bias", "false"},
    {MIXTRAL, "router_jitter_noise", "0"},
};

static const struct {
    unsigned types;
    const char *theirs, *ours;
} activations[] = {
    {GPT2, "gelu_new", "gelu_tanh"},  {GPT2, "gelu_pytorch_tanh", "gelu_tanh"},
    {GPT2, "gelu_fast", "gelu_tanh"}, {GPT2, "gelu", "gelu"},
    {GPT2, "relu", "relu"},           {ROTARY, "silu", "swiglu"},
    {ROTARY, "swish", "swiglu"},
};

typedef struct {
    bt_settings *settings;
    const char *path;
    json_t *config;
    unsigned type;
    bt_error *err;
} reading;

/* NULL for null too. */
static json_t *field_of(const json_t *object, const char *field)
{
    json_t *value = field ? json_object_get(object, field) : NULL;
    return json_is_null(value) ? NULL : value;
}

static double number_of(const reading *r, const char *field, double fallback)
{
    const json_t *value = field_of(r->config, field);
    return value ? json_number_value(value) : fallback;
}

static bt_path text_of(const json_t *value)
{
    char *text = json_dumps(value, JSON_ENCODE_ANY | JSON_REAL_PRECISION(15));
    bt_path shown = bt_path_format("%.100s", text ? text : "null");
    free(text);
    return shown;
}

static bt_status refuse(const reading *r, const char *field, const json_t *value,
                        const char *remedy)
{
    return BT_FAIL(r->err, BT_BAD_INPUT, "%s: %s is %s, which is not implemented; %s", r->path,
                   field, text_of(value).text, remedy);
}

static bt_status inherit(const reading *r, const char *key, const json_t *object, const char *field,
                         const char *fallback)
{
    const json_t *value = field_of(object, field);
    if (bt_settings_get(r->settings, key) || (!value && !fallback))
        return BT_OK;
    bt_path origin = bt_path_format("%s%s%s", r->path, field ? ": " : "", field ? field : "");
    return bt_settings_put(r->settings, key, value ? text_of(value).text : fallback, origin.text,
                           r->err);
}

static bt_status read_type(reading *r)
{
    const json_t *type = json_object_get(r->config, "model_type");
    for (size_t i = 0; i < BT_COUNT(types); i++)
        if (json_is_string(type) && strcmp(json_string_value(type), types[i].name) == 0)
            r->type = types[i].type;
    return r->type ? BT_OK
                   : refuse(r, "model_type", type, "use gpt2, llama, qwen2, qwen3 or mixtral");
}

/* It changes how the weights are stored, and nothing in the model. */
static void pass_own_quantization(const reading *r)
{
    json_t *own = json_loads(BT_MXFP4_CONFIG, 0, NULL);
    if (json_equal(own, json_object_get(r->config, "quantization_config")))
        json_object_del(r->config, "quantization_config");
    json_decref(own);
}

static bt_status check_fixed(const reading *r)
{
    for (size_t i = 0; i < BT_COUNT(fixed); i++) {
        const json_t *value = field_of(r->config, fixed[i].field);
        if (!value || !(fixed[i].types & r->type))
            continue;
        bt_path text =
            json_is_number(value) ? bt_path_format("%g", json_number_value(value)) : text_of(value);
        if (strcmp(text.text, fixed[i].value) != 0)
            return refuse(r, fixed[i].field, value,
                          bt_path_format("use a model in which it is %s", fixed[i].value).text);
    }
    return BT_OK;
}

static bt_status check_attention(const reading *r)
{
    size_t index;
    const json_t *kind, *window = field_of(r->config, "sliding_window");
    json_array_foreach(json_object_get(r->config, "layer_types"), index, kind)
        if (strcmp(text_of(kind).text, "\"full_attention\"") != 0)
            return refuse(r, "one of layer_types", kind, "use a model with full attention alone");
    const bt_setting *context = bt_settings_get(r->settings, "model.context");
    if (r->type == MIXTRAL && window &&
        (!context || context->is_list ||
         strtod(context->words.items[0], NULL) > json_number_value(window)))
        return refuse(r, "sliding_window", window, "lower max_position_embeddings to that");
    const json_t *bias = json_object_get(r->config, "attention_bias");
    if (r->type == LLAMA && json_is_true(bias) != json_is_true(field_of(r->config, "mlp_bias")))
        return refuse(r, "attention_bias", bias, "it must equal mlp_bias");
    return BT_OK;
}

/* We have one rate: GPT-2's three, or none of those that the other types have. */
static bt_status check_dropout(const reading *r)
{
    static const char *const of_gpt2[] = {"embd_pdrop", "attn_pdrop", NULL};
    static const char *const of_others[] = {"attention_dropout", NULL};
    bool gpt2 = r->type == GPT2;
    double fallback = gpt2 ? 0.1 : 0, rate = gpt2 ? number_of(r, "resid_pdrop", fallback) : 0;
    for (const char *const *field = gpt2 ? of_gpt2 : of_others; *field; field++)
        if (number_of(r, *field, fallback) != rate &&
            !bt_settings_get(r->settings, "model.dropout"))
            return BT_FAIL(r->err, BT_BAD_INPUT,
                           "%s: %s is %g and other places drop %g, but one rate serves them all; "
                           "choose it with model.dropout",
                           r->path, *field, number_of(r, *field, fallback), rate);
    return BT_OK;
}

static bt_status read_activation(const reading *r)
{
    const char *field = r->type == GPT2 ? "activation_function" : "hidden_act";
    const json_t *value = field_of(r->config, field);
    for (size_t i = 0; i < BT_COUNT(activations); i++)
        if (activations[i].types & r->type &&
            (!value || (json_is_string(value) &&
                        strcmp(json_string_value(value), activations[i].theirs) == 0)))
            return inherit(r, "model.activation", NULL, field, activations[i].ours);
    return refuse(r, field, value, r->type == GPT2 ? "use gelu_new, gelu or relu" : "use silu");
}

/* The older rope_scaling replaces rope_parameters. A base inside either beats the outer one. */
static bt_status read_rope(const reading *r)
{
    static const char *const scaling[][2] = {
        {"model.rope_factor", "factor"},
        {"model.rope_low", "low_freq_factor"},
        {"model.rope_high", "high_freq_factor"},
        {"model.rope_context", "original_max_position_embeddings"},
    };
    const char *name =
        json_object_size(field_of(r->config, "rope_scaling")) ? "rope_scaling" : "rope_parameters";
    const json_t *rope = field_of(r->config, name), *part = field_of(rope, "partial_rotary_factor");
    const json_t *kind = field_of(rope, field_of(rope, "rope_type") ? "rope_type" : "type");
    BT_TRY(r->err, inherit(r, "model.rope_base", rope, "rope_theta", NULL));
    if (part && json_number_value(part) != 1)
        return refuse(r, "partial_rotary_factor", part, "use a model in which it is 1");
    if (!kind || strcmp(text_of(kind).text, "\"default\"") == 0)
        return BT_OK;
    bool llama3 = strcmp(text_of(kind).text, "\"llama3\"") == 0;
    if (!llama3 && strcmp(text_of(kind).text, "\"linear\"") != 0)
        return refuse(r, bt_path_format("the rope_type in %s", name).text, kind,
                      "use default, linear or llama3");
    for (size_t i = 0; i < (llama3 ? BT_COUNT(scaling) : 1); i++) {
        if (!field_of(rope, scaling[i][1]))
            return BT_FAIL(r->err, BT_BAD_INPUT, "%s: %s lacks its %s; add it", r->path, name,
                           scaling[i][1]);
        BT_TRY(r->err, inherit(r, scaling[i][0], rope, scaling[i][1], NULL));
    }
    return BT_OK;
}

static bt_status read_config(reading *r)
{
    BT_TRY(r->err, bt_json_read(r->path, &r->config, r->err));
    BT_TRY(r->err, read_type(r));
    pass_own_quantization(r);
    BT_TRY(r->err, check_fixed(r));
    BT_TRY(r->err, check_dropout(r));
    BT_TRY(r->err, read_activation(r));
    BT_TRY(r->err, r->type & ROTARY ? read_rope(r) : BT_OK);
    for (size_t i = 0; i < BT_COUNT(inherited); i++)
        if (inherited[i].types & r->type)
            BT_TRY(r->err, inherit(r, inherited[i].key, r->config, inherited[i].field,
                                   inherited[i].fallback));
    return check_attention(r);
}

bt_status bt_pretrained_inherit(bt_settings *settings, const char *config_path, bt_error *err)
{
    reading r = {settings, config_path, .err = err};
    bt_status status = read_config(&r);
    json_decref(r.config);
    return status;
}
