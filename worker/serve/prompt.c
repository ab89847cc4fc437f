#include "worker/serve/prompt.h"

#include <stdlib.h>
#include <string.h>

#include "tokenizer/chat.h"

static bt_status require_tokenizer(const bt_engine *engine, bt_error *err)
{
    if (engine->tokenizer)
        return BT_OK;
    return BT_FAIL(err, BT_BAD_INPUT,
                   "%s keeps no tokenizer: set data.tokenizer and train a step more, or add the "
                   "tokenizer.json to a Hugging Face folder",
                   engine->checkpoint.folder.text);
}

static bt_status check_token(const bt_engine *engine, long long token, bt_error *err)
{
    if (token >= 0 && token < engine->sizes.vocab)
        return BT_OK;
    return BT_FAIL(err, BT_BAD_INPUT,
                   "the prompt has token %lld, beyond the model's vocabulary of %lld: reword it",
                   token, (long long)engine->sizes.vocab);
}

static bt_status encode_text(const bt_engine *engine, const char *text, size_t length,
                             bt_token_list *tokens, bt_error *err)
{
    BT_TRY(err, require_tokenizer(engine, err));
    int32_t start = bt_tokenizer_bos(engine->tokenizer);
    int32_t end = bt_tokenizer_eos(engine->tokenizer);
    if (start >= 0 && !BT_PUSH(*tokens, start))
        return BT_OUT_OF_MEMORY(err);
    if (bt_tokenizer_encode(engine->tokenizer, text, length, tokens, err) != BT_OK)
        return bt_error_prefix(err, "the prompt");
    if (tokens->count == 0 && end < 0)
        return BT_FAIL(err, BT_BAD_INPUT, "this model needs text to start from: give a prompt");
    if (tokens->count == 0 && !BT_PUSH(*tokens, end))
        return BT_OUT_OF_MEMORY(err);
    BT_EACH(token, *tokens)
        BT_TRY(err, check_token(engine, *token, err));
    return BT_OK;
}

bt_status bt_prompt_encode(const bt_engine *engine, const json_t *prompt, bt_token_list *tokens,
                           bt_error *err)
{
    if (json_is_string(prompt))
        return encode_text(engine, json_string_value(prompt), json_string_length(prompt), tokens,
                           err);
    size_t i;
    const json_t *id;
    json_array_foreach(prompt, i, id) {
        if (!json_is_integer(id))
            break;
        BT_TRY(err, check_token(engine, json_integer_value(id), err));
        if (!BT_PUSH(*tokens, (int32_t)json_integer_value(id)))
            return BT_OUT_OF_MEMORY(err);
    }
    if (tokens->count == 0 || tokens->count < json_array_size(prompt))
        return BT_FAIL(err, BT_BAD_INPUT, "a prompt is a string, or a list of token ids");
    return BT_OK;
}

/* NULL for one that a chat has no place for. */
static const char *role_of(const json_t *message)
{
    static const char *const roles[] = {"system", "user", "assistant"};
    const char *role = json_string_value(json_object_get(message, "role"));
    for (size_t i = 0; role && i < BT_COUNT(roles); i++)
        if (strcmp(role, roles[i]) == 0)
            return roles[i];
    return role && strcmp(role, "developer") == 0 ? "system" : NULL;
}

/* The content is a string, or parts of text that each go on a line of their own. */
static bt_status gather_content(const json_t *content, bt_text *text, bt_error *err)
{
    text->count = 0;
    size_t parts = BT_MAX(json_array_size(content), 1);
    for (size_t i = 0; i < parts; i++) {
        const json_t *part =
            json_is_array(content) ? json_object_get(json_array_get(content, i), "text") : content;
        if (!json_is_string(part))
            return BT_FAIL(err, BT_BAD_INPUT,
                           "its content must be a string, or parts of type text");
        if (!bt_text_append(text, "\n", i > 0) ||
            !bt_text_append(text, json_string_value(part), json_string_length(part)))
            return BT_OUT_OF_MEMORY(err);
    }
    return BT_OK;
}

static bt_status spell_chat(const bt_chat_layout *layout, const json_t *messages, bt_text *content,
                            bt_text *text, bt_error *err)
{
    if (json_array_size(messages) == 0)
        return BT_FAIL(err, BT_BAD_INPUT, "messages must be a list of {\"role\", \"content\"}");
    size_t i;
    const json_t *message;
    json_array_foreach(messages, i, message) {
        const char *role = role_of(message);
        if (!role)
            return BT_FAIL(err, BT_BAD_INPUT,
                           "messages[%zu]: its role must be system, user or assistant", i);
        if (gather_content(json_object_get(message, "content"), content, err) != BT_OK)
            return bt_error_prefix(err, "messages[%zu]", i);
        if (!bt_chat_add_heading(layout, role, text) ||
            !bt_chat_add_message(layout, content->items, content->count, text) ||
            !bt_text_append(text, layout->between_turns, strlen(layout->between_turns)))
            return BT_OUT_OF_MEMORY(err);
    }
    return bt_chat_add_heading(layout, "assistant", text) ? BT_OK : BT_OUT_OF_MEMORY(err);
}

bt_status bt_prompt_encode_chat(const bt_engine *engine, const json_t *messages,
                                bt_token_list *tokens, bt_error *err)
{
    BT_TRY(err, require_tokenizer(engine, err));
    const bt_chat_layout *layout = bt_chat_layout_of(engine->tokenizer);
    if (!layout)
        return BT_FAIL(err, BT_BAD_INPUT, BT_CHAT_UNKNOWN ": give a plain prompt");
    bt_text content = {0}, text = {0};
    bt_status status = spell_chat(layout, messages, &content, &text, err);
    if (status == BT_OK)
        status = encode_text(engine, text.items, text.count, tokens, err);
    free(content.items);
    free(text.items);
    return status;
}
