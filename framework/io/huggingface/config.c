#include "io/huggingface/config.h"

#include <ctype.h>
#include <string.h>

#include "base/files.h"
#include "base/json.h"
#include "tokenizer/chat.h"
#include "tokenizer/export.h"

static bt_status refuse(const char *what, const bt_spec_model *model, bt_error *err)
{
    return BT_FAIL(err, BT_BAD_INPUT,
                   "transformers has no %s model with %s; keep using the checkpoint itself",
                   model->arch, what);
}

static bt_status describe_gpt2(const bt_spec_model *m, json_t **out, bt_error *err)
{
    static const char *const activations[] = {[BT_SPEC_ACTIVATION_GELU_TANH] = "gelu_new",
                                              [BT_SPEC_ACTIVATION_GELU] = "gelu",
                                              [BT_SPEC_ACTIVATION_RELU] = "relu"};
    if (m->activation == BT_SPEC_ACTIVATION_SWIGLU)
        return refuse("model.activation swiglu", m, err);
    if (m->kv_heads != m->heads || m->heads * m->head_width != m->width)
        return refuse("a model.kv_heads or model.head_width of its own", m, err);
    *out = json_pack("{ss s[s] sI sI sI sI sI ss sf sf sf sf}", "model_type", "gpt2",
                     "architectures", "GPT2LMHeadModel", "n_positions", (json_int_t)m->context,
                     "n_embd", (json_int_t)m->width, "n_layer", (json_int_t)m->layers, "n_head",
                     (json_int_t)m->heads, "n_inner", (json_int_t)m->hidden, "activation_function",
                     activations[m->activation], "layer_norm_epsilon", m->norm_eps, "embd_pdrop",
                     m->dropout, "attn_pdrop", m->dropout, "resid_pdrop", m->dropout);
    return BT_OK;
}

/* What sets each type apart. */
static bt_status describe_type(const bt_spec_model *m, json_t **out, bt_error *err)
{
    if (m->activation != BT_SPEC_ACTIVATION_SWIGLU)
        return refuse("a model.activation other than swiglu", m, err);
    if ((m->experts > 0) + m->qk_norm + (m->bias || m->qkv_bias) > 1)
        return refuse("more than one of experts, model.qk_norm and biases", m, err);
    const char *name = m->experts                ? "Mixtral"
                       : m->qk_norm              ? "Qwen3"
                       : m->qkv_bias && !m->bias ? "Qwen2"
                                                 : "Llama";
    *out = json_pack("{so s[o]}", "model_type", json_sprintf("%c%s", tolower(*name), name + 1),
                     "architectures", json_sprintf("%sForCausalLM", name));
    if (m->experts)
        json_object_update_new(*out, json_pack("{sI sI sf sn}", "num_local_experts",
                                               (json_int_t)m->experts, "num_experts_per_tok",
                                               (json_int_t)m->top_k, "router_aux_loss_coef",
                                               m->router_loss, "sliding_window"));
    if (m->bias)
        json_object_update_new(*out,
                               json_pack("{sb sb}", "attention_bias", true, "mlp_bias", true));
    return BT_OK;
}

static json_t *describe_rope(const bt_spec_model *m)
{
    if (m->rope_factor == 1)
        return json_pack("{ss sf}", "rope_type", "default", "rope_theta", m->rope_base);
    json_t *rope = json_pack("{ss sf sf}", "rope_type", m->rope_context ? "llama3" : "linear",
                             "rope_theta", m->rope_base, "factor", m->rope_factor);
    if (m->rope_context)
        json_object_update_new(rope, json_pack("{sf sf sI}", "low_freq_factor", m->rope_low,
                                               "high_freq_factor", m->rope_high,
                                               "original_max_position_embeddings",
                                               (json_int_t)m->rope_context));
    return rope;
}

static bt_status describe_rotary(const bt_spec_model *m, json_t **out, bt_error *err)
{
    BT_TRY(err, describe_type(m, out, err));
    json_t *sizes = json_pack(
        "{sI sI sI sI sI sI sI ss sf sf so so?}", "max_position_embeddings", (json_int_t)m->context,
        "hidden_size", (json_int_t)m->width, "num_hidden_layers", (json_int_t)m->layers,
        "num_attention_heads", (json_int_t)m->heads, "num_key_value_heads", (json_int_t)m->kv_heads,
        "head_dim", (json_int_t)m->head_width, "intermediate_size", (json_int_t)m->hidden,
        "hidden_act", "silu", "rms_norm_eps", m->norm_eps, "rope_theta", m->rope_base,
        "rope_parameters", describe_rope(m), "rope_scaling",
        m->rope_factor == 1 ? NULL : describe_rope(m));
    return json_object_update_new(*out, sizes) == 0 ? BT_OK : BT_OUT_OF_MEMORY(err);
}

/* Null where the model has no such token, since transformers' defaults name other models' ids. */
static json_t *id_json(int32_t id, int64_t vocab)
{
    return id >= 0 && id < vocab ? json_integer(id) : json_null();
}

bt_status bt_config_of(const bt_spec_model *model, const bt_tokenizer *tokenizer, const char *dtype,
                       json_t **out, bt_error *err)
{
    *out = NULL;
    if (bt_spec_classifies(model))
        return BT_FAIL(err, BT_BAD_INPUT, "transformers has no cnn-bilstm model; use `bt predict`");
    if (model->library)
        return refuse("an architecture of your own", model, err);
    bool gpt2 = strcmp(model->arch, "gpt2") == 0;
    BT_TRY(err, (gpt2 ? describe_gpt2 : describe_rotary)(model, out, err));
    json_t *common = json_pack(
        "{sI sb ss ss so so}", "vocab_size", (json_int_t)model->vocab, "tie_word_embeddings",
        model->tied, "dtype", dtype, "torch_dtype", dtype, "bos_token_id",
        id_json(tokenizer ? bt_tokenizer_bos(tokenizer) : -1, model->vocab), "eos_token_id",
        id_json(tokenizer ? bt_tokenizer_eos(tokenizer) : -1, model->vocab));
    return json_object_update_new(*out, common) == 0 ? BT_OK : BT_OUT_OF_MEMORY(err);
}

typedef void amendment(const bt_tokenizer *tokenizer, const char *folder, json_t *file);

static bt_status amend(const bt_tokenizer *tokenizer, const char *folder, const char *name,
                       amendment *edit, bt_error *err)
{
    bt_path path = bt_path_format("%s/%s", folder, name);
    json_t *file = NULL;
    if (bt_file_exists(path.text))
        BT_TRY(err, bt_json_read(path.text, &file, err));
    file = file ? file : json_object();
    edit(tokenizer, folder, file);
    return bt_json_write(path.text, file, err);
}

static json_t *token_text(const bt_tokenizer *tokenizer, int32_t id)
{
    size_t length;
    const char *text = bt_tokenizer_piece(tokenizer, id, &length);
    return length ? json_stringn(text, length) : NULL;
}

static json_t *chat_template(const bt_chat_layout *chat, bool has_start)
{
    return json_sprintf(
        "%s{%% for message in messages %%}{{ '%s' + message['role'] + '%s' + "
        "message['content']%s + '%s%s' }}{%% endfor %%}{%% if add_generation_prompt "
        "%%}{{ '%sassistant%s' }}{%% endif %%}",
        has_start ? "{{ bos_token }}" : "", chat->before_role, chat->after_role,
        chat->trims ? " | trim" : "", chat->end_of_turn, chat->between_turns, chat->before_role,
        chat->after_role);
}

/* Without a class, transformers would build the tokenizer that is usual for the model's type. */
static void complete_tokenizer_config(const bt_tokenizer *tokenizer, const char *folder,
                                      json_t *file)
{
    const bt_chat_layout *chat = bt_chat_layout_of(tokenizer);
    int32_t start = bt_tokenizer_bos(tokenizer);
    bool has_template = bt_file_exists(bt_path_format("%s/chat_template.jinja", folder).text);
    json_t *defaults =
        json_pack("{ss so* so* so*}", "tokenizer_class", "PreTrainedTokenizerFast", "bos_token",
                  token_text(tokenizer, start), "eos_token",
                  token_text(tokenizer, bt_tokenizer_eos(tokenizer)), "chat_template",
                  chat && !has_template ? chat_template(chat, start >= 0) : NULL);
    json_object_update_missing_new(file, defaults);
}

static void add_stop(json_t *stops, int32_t id)
{
    for (size_t i = 0; i < json_array_size(stops); i++)
        if (json_integer_value(json_array_get(stops, i)) == id)
            return;
    if (id >= 0)
        json_array_append_new(stops, json_integer(id));
}

/* Examples end with either of two tokens, so generating must stop at both. */
static void complete_generation_config(const bt_tokenizer *tokenizer, const char *folder,
                                       json_t *file)
{
    (void)folder;
    json_t *given = json_object_get(file, "eos_token_id"), *stops = json_array();
    if (json_is_integer(given))
        json_array_append(stops, given);
    json_array_extend(stops, given);
    add_stop(stops, bt_chat_end_of_turn(tokenizer));
    add_stop(stops, bt_tokenizer_eos(tokenizer));
    json_object_del(file, "_from_model_config");
    if (json_array_size(stops))
        json_object_set(file, "eos_token_id", stops);
    json_decref(stops);
}

bt_status bt_config_write_tokenizer(const bt_tokenizer *tokenizer, const char *folder,
                                    bt_error *err)
{
    BT_TRY(err, bt_tokenizer_export(tokenizer, folder, err));
    BT_TRY(err, amend(tokenizer, folder, "tokenizer_config.json", complete_tokenizer_config, err));
    return amend(tokenizer, folder, "generation_config.json", complete_generation_config, err);
}
