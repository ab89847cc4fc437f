#include "tokenizer/export.h"

#include "base/files.h"
#include "base/json.h"
#include "tokenizer/chat.h"

static const char *const token_keys[] = {"bos_token", "eos_token", "pad_token"};
static const char *const id_keys[] = {"bos_token_id", "eos_token_id", "pad_token_id"};

static int32_t special_id(const bt_tokenizer *tokenizer, size_t index)
{
    const bt_special_tokens *special = bt_tokenizer_special(tokenizer);
    return (const int32_t[]){special->bos, special->eos, special->pad}[index];
}

static bool is_set(const bt_tokenizer *tokenizer, const char *key)
{
    return json_object_get(bt_tokenizer_files(tokenizer)->settings, key) != NULL;
}

static json_t *string_json(bt_var text)
{
    return text.kind == BT_VAR_STRING ? json_stringn(text.text, text.count) : json_null();
}

void bt_tokenizer_export_ids(const bt_tokenizer *tokenizer, int64_t vocab, json_t *config)
{
    for (size_t i = 0; i < BT_COUNT(id_keys); i++) {
        int32_t id = tokenizer ? special_id(tokenizer, i) : BT_NO_TOKEN;
        json_t *imported =
            tokenizer ? json_object_get(bt_tokenizer_files(tokenizer)->settings, id_keys[i]) : NULL;
        bool overrides = tokenizer && is_set(tokenizer, token_keys[i]);
        if (!overrides && json_object_get(config, id_keys[i]))
            continue;
        /* transformers zeroes the pad token's embedding gradient, so that id is not filled in. */
        if (imported && !overrides)
            json_object_set(config, id_keys[i], imported);
        else if (overrides || strcmp(token_keys[i], "pad_token") != 0)
            json_object_set_new(config, id_keys[i],
                                id >= 0 && id < vocab ? json_integer(id) : json_null());
    }
}

typedef struct {
    const bt_tokenizer *tokenizer;
    const char *folder;
    bt_chat chat; /* with no template if the tokenizer cannot chat */
} exporter;

/* A file that needs no change keeps its bytes. */
static bt_status amend(const exporter *e, const char *name,
                       void (*edit)(const exporter *e, json_t *file), bt_error *err)
{
    bt_path path = bt_path_format("%s/%s", e->folder, name);
    json_t *before = NULL;
    if (bt_file_exists(path.text))
        BT_TRY(err, bt_json_read(path.text, &before, err));
    json_t *file = before ? json_deep_copy(before) : json_object();
    edit(e, file);
    bool is_same = json_equal(before, file);
    json_decref(before);
    if (!is_same)
        return bt_json_write(path.text, file, err);
    json_decref(file);
    return BT_OK;
}

static void set_tokens(const exporter *e, json_t *file)
{
    for (size_t i = 0; i < BT_COUNT(token_keys); i++)
        if (is_set(e->tokenizer, token_keys[i]))
            json_object_set_new(
                file, token_keys[i],
                string_json(bt_tokenizer_name(e->tokenizer, special_id(e->tokenizer, i))));
}

/* Without a class, transformers would build the tokenizer that is usual for the model's type. */
static void complete_tokenizer_config(const exporter *e, json_t *file)
{
    const bt_tokenizer *tokenizer = e->tokenizer;
    bt_var bos = bt_tokenizer_name(tokenizer, bt_tokenizer_bos(tokenizer)),
           eos = bt_tokenizer_name(tokenizer, bt_tokenizer_eos(tokenizer));
    bool lacks_template =
        e->chat.is_built_in && !bt_tokenizer_files(tokenizer)->texts[BT_CHAT_TEMPLATE_JINJA].count;
    json_object_update_missing_new(
        file, json_pack("{ss so* so* so*}", "tokenizer_class", "PreTrainedTokenizerFast",
                        "bos_token", bos.kind ? string_json(bos) : NULL, "eos_token",
                        eos.kind ? string_json(eos) : NULL, "chat_template",
                        lacks_template ? string_json(e->chat.source) : NULL));
    set_tokens(e, file);
    if (is_set(tokenizer, "chat_template"))
        json_object_del(file, "chat_template");
    if (is_set(tokenizer, "bos_token"))
        json_object_set_new(file, "add_bos_token", json_boolean(bos.kind));
}

static void set_post_processor(const exporter *e, json_t *definition)
{
    int32_t id = bt_tokenizer_bos(e->tokenizer);
    json_t *name = string_json(bt_tokenizer_name(e->tokenizer, id)), *tokens = json_object();
    json_t *single = json_pack("[{s{ss si}}]", "Sequence", "id", "A", "type_id", 0);
    if (json_is_string(name)) {
        json_array_insert_new(single, 0,
                              json_pack("{s{sO si}}", "SpecialToken", "id", name, "type_id", 0));
        json_object_set_new(tokens, json_string_value(name),
                            json_pack("{sO s[i] s[O]}", "id", name, "ids", id, "tokens", name));
    }
    json_t *pair = json_copy(single);
    json_array_append_new(pair, json_pack("{s{ss si}}", "Sequence", "id", "B", "type_id", 1));
    json_object_set_new(definition, "post_processor",
                        json_pack("{ss so so so}", "type", "TemplateProcessing", "single", single,
                                  "pair", pair, "special_tokens", tokens));
    json_decref(name);
}

static void add_stop(json_t *stops, int32_t id)
{
    for (size_t i = 0; i < json_array_size(stops); i++)
        if (json_integer_value(json_array_get(stops, i)) == id)
            return;
    if (id >= 0)
        json_array_append_new(stops, json_integer(id));
}

/* Generation must stop at every token with which an example can end. */
static void complete_generation_config(const exporter *e, json_t *file)
{
    const bt_tokenizer *tokenizer = e->tokenizer;
    const json_t *settings = bt_tokenizer_files(tokenizer)->settings;
    bool is_new = !json_object_size(file);
    for (size_t i = 0; i < BT_COUNT(id_keys); i++) {
        if (is_new && json_object_get(settings, id_keys[i]))
            json_object_set(file, id_keys[i], json_object_get(settings, id_keys[i]));
        if (is_set(tokenizer, token_keys[i]) && strcmp(token_keys[i], "eos_token") != 0)
            json_object_set_new(file, id_keys[i],
                                special_id(tokenizer, i) < 0
                                    ? json_null()
                                    : json_integer(special_id(tokenizer, i)));
    }
    json_t *given = json_object_get(file, "eos_token_id"), *stops = json_array();
    if (json_is_integer(given))
        json_array_append(stops, given);
    json_array_extend(stops, given);
    size_t given_count = json_array_size(stops);
    BT_EACH(stop, bt_tokenizer_special(tokenizer)->stops) {
        bt_var name = bt_tokenizer_name(tokenizer, *stop), source = e->chat.source;
        bool is_used = name.count && source.count &&
                       (e->chat.is_built_in || is_set(tokenizer, "chat_template")) &&
                       memmem(source.text, source.count, name.text, name.count);
        const json_t *listed = json_object_get(settings, "stop_tokens");
        for (size_t i = 0; i < json_array_size(listed); i++)
            is_used |= json_is_string(json_array_get(listed, i)) &&
                       bt_var_is(name, json_string_value(json_array_get(listed, i)));
        if (is_used)
            add_stop(stops, *stop);
    }
    add_stop(stops, bt_tokenizer_eos(tokenizer));
    if (json_array_size(stops) > given_count) {
        json_object_del(file, "_from_model_config");
        json_object_set(file, "eos_token_id", stops);
    }
    json_decref(stops);
}

static bt_status write_files(const exporter *e, bt_error *err)
{
    const bt_tokenizer *tokenizer = e->tokenizer;
    const bt_model_files *files = bt_tokenizer_files(tokenizer);
    bt_var source = e->chat.source, for_tools = bt_model_files_setting(files, "tool_use_template");
    BT_TRY(err, bt_tokenizer_save_for_others(tokenizer, e->folder, err));
    if (is_set(tokenizer, "chat_template") && source.count) {
        BT_TRY(err, bt_file_replace(bt_path_format("%s/chat_template.jinja", e->folder).text,
                                    source.text, source.count, err));
    } else if (for_tools.count) {
        bt_path folder = bt_path_format("%s/additional_chat_templates", e->folder);
        BT_TRY(err, bt_folder_create(folder.text, err));
        BT_TRY(err, bt_file_replace(bt_path_format("%s/tool_use.jinja", folder.text).text,
                                    for_tools.text, for_tools.count, err));
    }
    if (is_set(tokenizer, "bos_token"))
        BT_TRY(err, amend(e, "tokenizer.json", set_post_processor, err));
    if (files->texts[BT_SPECIAL_TOKENS_MAP].count)
        BT_TRY(err, amend(e, "special_tokens_map.json", set_tokens, err));
    BT_TRY(err, amend(e, "tokenizer_config.json", complete_tokenizer_config, err));
    return amend(e, "generation_config.json", complete_generation_config, err);
}

bt_status bt_tokenizer_export(const bt_tokenizer *tokenizer, const char *folder, bt_error *err)
{
    exporter e = {tokenizer, .folder = folder};
    /* A template that we refuse goes out as it came. */
    bt_status status =
        bt_chat_open(tokenizer, &e.chat, err) == BT_NO_MEMORY ? BT_NO_MEMORY : write_files(&e, err);
    bt_chat_close(&e.chat);
    return status;
}
