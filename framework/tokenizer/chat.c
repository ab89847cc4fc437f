#include "tokenizer/chat.h"

#include <xxhash.h>

#include "base/files.h"
#include "base/json_data.h"
#include "tokenizer/messages.h"

typedef struct {
    const char *name, *before_role, *after_role, *end_of_turn, *between_turns;
    bool trims; /* the whitespace around a message */
} layout;

static const layout layouts[] = {
#define BT_CHAT_LAYOUT(...) {__VA_ARGS__},
#include "tokenizer/chat_layouts.def"
#undef BT_CHAT_LAYOUT
};

static bool has_tokens(const bt_tokenizer *tokenizer, const layout *l)
{
    return bt_tokenizer_added_token(tokenizer, l->before_role) != BT_NO_TOKEN &&
           bt_tokenizer_added_token(tokenizer, l->end_of_turn) != BT_NO_TOKEN;
}

static bt_status copy_text(bt_chat *chat, const char *text, bt_var *out, bt_error *err)
{
    char *copy = bt_bump_allocate(&chat->arena, strlen(text) + 1);
    if (!copy)
        return BT_OUT_OF_MEMORY(err);
    *out = bt_var_text(memcpy(copy, text, strlen(text) + 1));
    return BT_OK;
}

/* The first release trimmed ASCII whitespace alone. */
static bt_status write_layout(bt_chat *chat, const layout *l, bt_error *err)
{
    bool is_legacy = bt_model_files_are_legacy(bt_tokenizer_files(chat->tokenizer));
    const char *trim = !l->trims ? "" : is_legacy ? " | trim(' \\t\\n\\r\\v\\f')" : " | trim";
    bt_path source = bt_path_format(
        "%s{%% for message in messages %%}{{ '%s' + message['role'] + '%s' }}"
        "{%% set turn = message['content']%s + '%s' %%}"
        "{%% if message['role'] == 'assistant' %%}{%% generation %%}{{ turn }}{%% endgeneration "
        "%%}{%% else %%}{{ turn }}{%% endif %%}"
        "{{ '%s' }}{%% endfor %%}{%% if add_generation_prompt %%}{{ '%sassistant%s' }}{%% endif "
        "%%}",
        bt_tokenizer_bos(chat->tokenizer) != BT_NO_TOKEN ? "{{ bos_token }}" : "", l->before_role,
        l->after_role, trim, l->end_of_turn, l->between_turns, l->before_role, l->after_role);
    chat->is_built_in = true;
    return copy_text(chat, source.text, &chat->source, err);
}

static bt_status choose_source(bt_chat *chat, bt_error *err)
{
    const bt_tokenizer *tokenizer = chat->tokenizer;
    chat->source = bt_model_files_template(bt_tokenizer_files(tokenizer), false);
    for (const layout *l = layouts; l < layouts + BT_COUNT(layouts); l++) {
        if (bt_var_is(chat->source, l->name) && !has_tokens(tokenizer, l))
            return BT_FAIL(err, BT_BAD_INPUT,
                           "data.chat_template: %s needs the tokens %s and %s, which the tokenizer "
                           "lacks; add them, or name a template's file",
                           l->name, l->before_role, l->end_of_turn);
        if (has_tokens(tokenizer, l) && (!chat->source.kind || bt_var_is(chat->source, l->name)))
            return write_layout(chat, l, err);
    }
    if (chat->source.kind)
        return BT_OK;
    return BT_FAIL(
        err, BT_BAD_INPUT,
        "the tokenizer has no chat template, and neither ChatML's <|im_end|> nor Llama 3's "
        "<|eot_id|>; name a template in data.chat_template, or use plain prompts and completions");
}

static bt_status refuse_template(bt_error *err)
{
    if (err->status != BT_BAD_INPUT)
        return err->status;
    return BT_FAIL(err, BT_BAD_INPUT,
                   "the chat template, %s; correct the messages, or name another template in "
                   "data.chat_template",
                   err->message);
}

static bt_status define(bt_chat *chat, const char *name, bt_var value, bt_error *err)
{
    bt_var key;
    BT_TRY(err, copy_text(chat, name, &key, err));
    return !bt_var_is_given(value) || bt_var_put(&chat->arena, &chat->variables, key, value)
               ? BT_OK
               : BT_OUT_OF_MEMORY(err);
}

/* Templates see every NAME_token of the tokenizer's config. */
static bt_status define_tokens(bt_chat *chat, bt_var config, bt_error *err)
{
    for (size_t i = 0; config.kind == BT_VAR_DICT && i < config.count; i++) {
        bt_var key = config.items[2 * i], value = config.items[2 * i + 1];
        value = value.kind == BT_VAR_DICT ? bt_var_get(value, "content") : value;
        if (value.kind == BT_VAR_STRING && key.count > 6 &&
            memcmp(key.text + key.count - 6, "_token", 6) == 0 &&
            !bt_var_put(&chat->arena, &chat->variables, key, value))
            return BT_OUT_OF_MEMORY(err);
    }
    return BT_OK;
}

static bt_status define_variables(bt_chat *chat, bt_error *err)
{
    const bt_model_files *files = bt_tokenizer_files(chat->tokenizer);
    const bt_special_tokens *special = bt_tokenizer_special(chat->tokenizer);
    bt_var config = files->parsed[BT_TOKENIZER_CONFIG];
    chat->variables = bt_var_dict(NULL, 0);
    BT_TRY(err, define_tokens(chat, files->parsed[BT_SPECIAL_TOKENS_MAP], err));
    BT_TRY(err, define_tokens(chat, bt_var_get(config, "extra_special_tokens"), err));
    BT_TRY(err, define_tokens(chat, config, err));
    /* Where the config says that there is no BOS, a template's bos_token is empty, whatever id
     * config.json has. */
    if (chat->is_built_in || special->prefix.count || !config.kind)
        BT_TRY(err, define(chat, "bos_token",
                           bt_tokenizer_name(chat->tokenizer,
                                             chat->is_built_in ? bt_tokenizer_bos(chat->tokenizer)
                                                               : special->bos),
                           err));
    if (bt_model_files_token(files, "bos_token").kind == BT_VAR_NONE)
        BT_TRY(err, define(chat, "bos_token", BT_VAR_LITERAL(""), err));
    bt_var eos = bt_model_files_token(files, "eos_token");
    BT_TRY(err, define(chat, "eos_token",
                       eos.kind ? eos : bt_tokenizer_name(chat->tokenizer, special->eos), err));
    BT_TRY(err, define(chat, "pad_token", bt_tokenizer_name(chat->tokenizer, special->pad), err));

    const json_t *words = json_object_get(files->settings, "chat_template_kwargs");
    for (size_t i = 0; i < json_array_size(words); i++) {
        const char *word = json_string_value(json_array_get(words, i)),
                   *equals = word ? strchr(word, '=') : NULL;
        bt_var value;
        if (equals && bt_json_parse_once(equals + 1, strlen(equals + 1), &chat->arena, &value,
                                         &(bt_error){0}) != BT_OK)
            value = bt_var_text(equals + 1);
        if (equals && !bt_var_put(&chat->arena, &chat->variables,
                                  bt_var_string(word, (size_t)(equals - word)), value))
            return BT_OUT_OF_MEMORY(err);
    }
    return BT_OK;
}

/* A template that does not read parts fails on them, drops them, or prints them as a Python list.
 */
static bool probe_parts(bt_chat *chat)
{
    static const char probe[] =
        "[{\"role\": \"user\", \"content\": [{\"type\": \"text\", \"text\": \"@first@\"}, "
        "{\"type\": \"text\", \"text\": \"@second@\"}]}]";
    bt_conversation conversation = {.is_probe = true};
    bt_jinja_output output = {0};
    bt_error ignored;
    bool reads =
        bt_json_parse_once(probe, strlen(probe), &chat->arena, &conversation.messages, &ignored) ==
            BT_OK &&
        bt_chat_render(chat, &conversation, false, &chat->arena, &output, &ignored) == BT_OK &&
        bt_text_append(&output.text, "", 1) && strstr(output.text.items, "@second@") &&
        !strstr(output.text.items, "@first@'") && !strstr(output.text.items, "@first@\"");
    bt_jinja_output_release(&output);
    return reads;
}

bt_status bt_chat_open(const bt_tokenizer *tokenizer, bt_chat *chat, bt_error *err)
{
    *chat = (bt_chat){.tokenizer = tokenizer};
    const bt_model_files *files = bt_tokenizer_files(tokenizer);
    BT_TRY(err, choose_source(chat, err));
    bt_var for_tools = chat->is_built_in ? chat->source : bt_model_files_template(files, true);
    if (bt_jinja_parse(chat->source.text, chat->source.count, &chat->template, err) != BT_OK ||
        (for_tools.text != chat->source.text &&
         bt_jinja_parse(for_tools.text, for_tools.count, &chat->tool_template, err) != BT_OK))
        return refuse_template(err);
    const char *date = json_string_value(json_object_get(files->settings, "date"));
    if (!date || !strptime(date, "%F", &chat->now))
        localtime_r(&(time_t){time(NULL)}, &chat->now);
    BT_TRY(err, define_variables(chat, err));
    chat->reads_parts = probe_parts(chat);
    return BT_OK;
}

void bt_chat_close(bt_chat *chat)
{
    bt_jinja_destroy(chat->template);
    bt_jinja_destroy(chat->tool_template);
    bt_bump_release(&chat->arena);
    *chat = (bt_chat){0};
}

static bool mentions(const bt_model_files *files, const char *word)
{
    for (int for_tools = 0; for_tools < 2; for_tools++) {
        bt_var source = bt_model_files_template(files, for_tools);
        if (source.count && memmem(source.text, source.count, word, strlen(word)))
            return true;
    }
    return false;
}

bool bt_chat_mentions(const bt_chat *chat, const char *word)
{
    return mentions(bt_tokenizer_files(chat->tokenizer), word);
}

static bt_var *append_entries(bt_var *at, bt_var dict)
{
    return dict.kind == BT_VAR_DICT && dict.count
               ? mempcpy(at, dict.items, 2 * (size_t)dict.count * sizeof *at)
               : at;
}

bt_status bt_chat_render(const bt_chat *chat, const bt_conversation *conversation,
                         bool add_generation_prompt, bt_bump_arena *arena, bt_jinja_output *output,
                         bt_error *err)
{
    const bt_var none = {.kind = BT_VAR_NONE};
    bool has_tools = bt_var_is_given(conversation->tools);
    const bt_var fixed[] = {BT_VAR_LITERAL("messages"),
                            conversation->messages,
                            BT_VAR_LITERAL("add_generation_prompt"),
                            bt_var_bool(add_generation_prompt),
                            BT_VAR_LITERAL("tools"),
                            conversation->tools};
    const bt_var defaults[] = {BT_VAR_LITERAL("tools"), none, BT_VAR_LITERAL("documents"), none};
    bt_var *entries = bt_var_allocate(
        arena, BT_COUNT(fixed) + BT_COUNT(defaults) +
                   2 * ((size_t)conversation->arguments.count + chat->variables.count));
    if (!entries)
        return BT_OUT_OF_MEMORY(err);
    /* The first of a name wins. */
    bt_var *end = append_entries(entries, bt_var_dict(fixed, 2 + has_tools));
    end = append_entries(append_entries(end, conversation->arguments), chat->variables);
    end = append_entries(end, bt_var_dict(defaults, 2));
    const bt_jinja *template =
        has_tools && chat->tool_template ? chat->tool_template : chat->template;
    return bt_jinja_render(template, bt_var_dict(entries, (size_t)(end - entries) / 2), &chat->now,
                           conversation->is_probe, output, err) == BT_OK
               ? BT_OK
               : refuse_template(err);
}

bt_status bt_chat_render_adapting(const bt_chat *chat, bt_conversation *conversation,
                                  bool add_generation_prompt, bt_bump_arena *arena,
                                  bt_jinja_output *output, bt_error *err)
{
    bt_status status =
        bt_chat_render(chat, conversation, add_generation_prompt, arena, output, err);
    if (status != BT_BAD_INPUT)
        return status;
    bt_var before = conversation->messages;
    if (!bt_messages_adapt(arena, &conversation->messages))
        return BT_OUT_OF_MEMORY(err);
    if (bt_var_equal(before, conversation->messages))
        return status;
    bt_error second = {0};
    status = bt_chat_render(chat, conversation, add_generation_prompt, arena, output, &second);
    *err = second;
    return status;
}

static uint64_t hash_string(bt_var string, uint64_t hash)
{
    return XXH3_64bits_withSeed(string.count ? string.text : "", string.count, hash + 1);
}

uint64_t bt_chat_identity(const bt_tokenizer *tokenizer)
{
    const bt_model_files *files = bt_tokenizer_files(tokenizer);
    const bt_special_tokens *special = bt_tokenizer_special(tokenizer);
    if (!special->differs_from_legacy && !bt_model_files_template(files, true).kind)
        return 0;
    uint64_t hash = hash_string(bt_model_files_template(files, false),
                                hash_string(bt_model_files_template(files, true), 0));
    const int32_t ids[] = {special->bos, special->eos, special->pad, special->prefixes_documents};
    hash = XXH3_64bits_withSeed(ids, sizeof ids, hash);
    hash = XXH3_64bits_withSeed(special->prefix.items, special->prefix.count * sizeof *ids, hash);
    hash = XXH3_64bits_withSeed(special->stops.items, special->stops.count * sizeof *ids, hash);
    const json_t *words = json_object_get(files->settings, "chat_template_kwargs"), *word;
    size_t i;
    json_array_foreach(words, i, word)
        hash = hash_string(bt_var_string(json_string_value(word), json_string_length(word)), hash);
    return hash;
}

uint64_t bt_chat_cache_key(const bt_tokenizer *tokenizer)
{
    const bt_model_files *files = bt_tokenizer_files(tokenizer);
    const bt_text *config = &files->texts[BT_TOKENIZER_CONFIG];
    uint64_t hash = hash_string(bt_var_string(config->items, config->count),
                                bt_chat_identity(tokenizer) + bt_model_files_are_legacy(files));
    return mentions(files, "strftime_now")
               ? hash_string(bt_model_files_setting(files, "date"), hash)
               : hash;
}
