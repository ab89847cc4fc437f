#include "tokenizer/model_files.h"

#include <stdlib.h>
#include <time.h>

#include "base/files.h"
#include "base/json.h"
#include "base/json_settings.h"

enum { SETTINGS_VERSION = 1, FILE_MIB_MAX = 64 };

#define SETTINGS_FILE "tokenization.json"

static const char *const names[BT_MODEL_FILE_COUNT] = {
    "tokenizer_config.json", "special_tokens_map.json", "generation_config.json",
    "chat_template.json", "chat_template.jinja"};

bool bt_is_legacy_checkpoint(const char *folder)
{
    bt_path settings = bt_path_format("%s/" SETTINGS_FILE, folder);
    if (!bt_file_exists(settings.text))
        return bt_file_exists(bt_path_format("%s/manifest.json", folder).text) &&
               bt_file_exists(bt_path_format("%s/spec.yaml", folder).text);
    bt_model_files files = {0};
    bool is_legacy = bt_json_read(settings.text, &files.settings, &(bt_error){0}) == BT_OK &&
                     bt_model_files_are_legacy(&files);
    json_decref(files.settings);
    return is_legacy;
}

bool bt_model_files_are_legacy(const bt_model_files *files)
{
    return json_is_true(json_object_get(files->settings, "legacy"));
}

/* A checkpoint has no config.json, and no folders, so what they say goes into the settings. */
static bt_status gather_settings(const char *folder, bt_model_files *files, bt_error *err)
{
    bt_path path = bt_path_format("%s/config.json", folder);
    json_t *config = NULL;
    if (bt_file_exists(path.text) && bt_json_read(path.text, &config, err) == BT_FAILED)
        return BT_FAILED;
    static const char *const keys[] = {"bos_token_id", "eos_token_id", "pad_token_id"};
    for (size_t i = 0; i < BT_COUNT(keys); i++) {
        json_t *id = json_object_get(json_object_get(config, "text_config"), keys[i]);
        id = json_object_get(config, keys[i]) ? json_object_get(config, keys[i]) : id;
        if (id && !json_is_null(id))
            json_object_set(files->settings, keys[i], id);
    }
    json_decref(config);

    path = bt_path_format("%s/additional_chat_templates/tool_use.jinja", folder);
    bt_text text = {0};
    bt_status status =
        bt_file_exists(path.text) ? bt_text_read_file(path.text, FILE_MIB_MAX, &text, err) : BT_OK;
    if (status == BT_OK && text.count)
        json_object_set_new(files->settings, "tool_use_template",
                            json_stringn(text.items, text.count));
    free(text.items);
    return status;
}

static bt_status read_settings(const char *folder, bt_model_files *files, bt_error *err)
{
    bt_path path = bt_path_format("%s/" SETTINGS_FILE, folder ? folder : "");
    if (folder && bt_file_exists(path.text)) {
        BT_TRY(err, bt_json_read(path.text, &files->settings, err));
        if (json_integer_value(json_object_get(files->settings, "version")) > SETTINGS_VERSION)
            return BT_FAIL(err, BT_BAD_INPUT, "a later release wrote %s: upgrade", path.text);
        return BT_OK;
    }
    files->settings = json_pack("{si sb}", "version", SETTINGS_VERSION, "legacy",
                                folder && bt_is_legacy_checkpoint(folder));
    if (!files->settings)
        return BT_OUT_OF_MEMORY(err);
    return folder ? gather_settings(folder, files, err) : BT_OK;
}

bt_status bt_model_files_read(const char *folder, bt_model_files *files, bt_error *err)
{
    BT_TRY(err, read_settings(folder, files, err));
    for (size_t i = 0; folder && i < BT_MODEL_FILE_COUNT; i++) {
        bt_path path = bt_path_format("%s/%s", folder, names[i]);
        bt_text *text = &files->texts[i];
        if (bt_file_exists(path.text))
            BT_TRY(err, bt_text_read_file(path.text, FILE_MIB_MAX, text, err));
        if (!text->count || i >= BT_COUNT(files->parsed))
            continue;
        bt_error problem = {0};
        if (bt_json_parse_settings(text->items, text->count, &files->arena, &files->parsed[i],
                                   &problem) != BT_OK &&
            !bt_model_files_are_legacy(files))
            return BT_FAIL(err, problem.status, "%s: %s; correct it, or fetch it again", path.text,
                           problem.message);
    }
    return BT_OK;
}

bt_status bt_model_files_save(const bt_model_files *files, const char *folder, bool with_settings,
                              bt_error *err)
{
    for (size_t i = 0; i < BT_MODEL_FILE_COUNT; i++)
        if (files->texts[i].count)
            BT_TRY(err, bt_file_replace(bt_path_format("%s/%s", folder, names[i]).text,
                                        files->texts[i].items, files->texts[i].count, err));
    return with_settings ? bt_json_write(bt_path_format("%s/" SETTINGS_FILE, folder).text,
                                         json_incref(files->settings), err)
                         : BT_OK;
}

static bt_status set_template(json_t *stored, const char *name, bt_error *err)
{
    const char *before = json_string_value(json_object_get(stored, "chat_template_path"));
    /* A run goes on from its own copy when the file has gone. */
    if (before && strcmp(before, name) == 0 && !bt_file_exists(name))
        return BT_OK;
    bt_text text = {0};
    bool is_built_in = false;
#define BT_CHAT_LAYOUT(layout, ...) is_built_in |= strcmp(name, layout) == 0;
#include "tokenizer/chat_layouts.def"
#undef BT_CHAT_LAYOUT
    bt_status status = is_built_in ? BT_OK : bt_text_read_file(name, FILE_MIB_MAX, &text, err);
    if (status == BT_OK && !is_built_in && (!text.count || !memchr(text.items, '{', text.count)))
        status = BT_FAIL(err, BT_BAD_INPUT, "%s holds no Jinja template", name);
    if (status == BT_OK) {
        json_object_set_new(stored, "chat_template",
                            is_built_in ? json_string(name) : json_stringn(text.items, text.count));
        json_object_set_new(stored, "chat_template_path", json_string(name));
    }
    free(text.items);
    return status == BT_OK ? BT_OK : bt_error_prefix(err, "data.chat_template");
}

static bool set_words(json_t *stored, const char *key, const char *const *words, size_t count)
{
    bool ok = !count || json_object_set_new(stored, key, json_array()) == 0;
    for (size_t i = 0; ok && i < count; i++)
        ok = json_array_append_new(json_object_get(stored, key), json_string(words[i])) == 0;
    return ok;
}

static bool set_word(json_t *stored, const char *key, const char *word)
{
    return !word || json_object_set_new(stored, key, json_string(word)) == 0;
}

bt_status bt_model_files_configure(bt_model_files *files, const bt_tokenizer_settings *settings,
                                   bt_error *err)
{
    json_t *stored = files->settings;
    if (settings->chat_template)
        BT_TRY(err, set_template(stored, settings->chat_template, err));
    for (size_t i = 0; i < settings->template_argument_count; i++)
        if (!strchr(settings->template_arguments[i], '='))
            return BT_FAIL(err, BT_BAD_INPUT, "a template's argument is NAME=VALUE, not '%.100s'",
                           settings->template_arguments[i]);
    char today[sizeof "2000-01-01"];
    strftime(today, sizeof today, "%F", localtime_r(&(time_t){time(NULL)}, &(struct tm){0}));
    bool ok = json_object_set_new(stored, "legacy", json_boolean(settings->legacy)) == 0 &&
              set_word(stored, "date",
                       settings->keeps_date && json_object_get(stored, "date") ? NULL : today) &&
              set_word(stored, "bos_token", settings->bos_token) &&
              set_word(stored, "eos_token", settings->eos_token) &&
              set_word(stored, "pad_token", settings->pad_token) &&
              set_words(stored, "stop_tokens", settings->stop_tokens, settings->stop_token_count) &&
              set_words(stored, "chat_template_kwargs", settings->template_arguments,
                        settings->template_argument_count);
    return ok ? BT_OK
              : BT_FAIL(err, BT_BAD_INPUT, "a special token or a template's argument is not UTF-8");
}

void bt_model_files_release(bt_model_files *files)
{
    for (size_t i = 0; i < BT_MODEL_FILE_COUNT; i++)
        free(files->texts[i].items);
    json_decref(files->settings);
    bt_bump_release(&files->arena);
}

bt_var bt_model_files_setting(const bt_model_files *files, const char *key)
{
    const json_t *value = json_object_get(files->settings, key);
    return json_is_string(value)
               ? bt_var_string(json_string_value(value), json_string_length(value))
               : (bt_var){0};
}

bt_var bt_model_files_token(const bt_model_files *files, const char *key)
{
    bt_var token = bt_model_files_setting(files, key);
    if (bt_var_is(token, "none"))
        return (bt_var){.kind = BT_VAR_NONE};
    for (size_t i = BT_TOKENIZER_CONFIG;
         i <= BT_SPECIAL_TOKENS_MAP && token.kind != BT_VAR_STRING &&
         !bt_model_files_are_legacy(files);
         i++) {
        token = bt_var_get(files->parsed[i], key);
        token = token.kind == BT_VAR_DICT ? bt_var_get(token, "content") : token;
    }
    return token.kind == BT_VAR_STRING ? token : (bt_var){0};
}

/* tokenizer_config.json has a string, or a list of {"name", "template"}. */
static bt_var named_template(bt_var templates, const char *name)
{
    for (size_t i = 0; templates.kind == BT_VAR_LIST && i < templates.count; i++)
        if (bt_var_is(bt_var_get(templates.items[i], "name"), name))
            return bt_var_get(templates.items[i], "template");
    return strcmp(name, "default") == 0 ? templates : (bt_var){0};
}

bt_var bt_model_files_template(const bt_model_files *files, bool for_tools)
{
    bt_var chosen = bt_model_files_setting(files, "chat_template");
    if (chosen.kind || bt_model_files_are_legacy(files))
        return chosen;
    const bt_text *file = &files->texts[BT_CHAT_TEMPLATE_JINJA];
    bt_var listed = file->count ? bt_var_string(file->items, file->count)
                                : bt_var_get(files->parsed[BT_TOKENIZER_CONFIG], "chat_template");
    const bt_var choices[] = {bt_model_files_setting(files, "tool_use_template"),
                              named_template(listed, "tool_use"), named_template(listed, "default"),
                              bt_var_get(files->parsed[BT_CHAT_TEMPLATE_JSON], "chat_template")};
    for (size_t i = for_tools ? 0 : 2; i < BT_COUNT(choices); i++)
        if (choices[i].kind == BT_VAR_STRING)
            return choices[i];
    return (bt_var){0};
}
