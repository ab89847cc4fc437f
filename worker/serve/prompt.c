#include "worker/serve/prompt.h"

#include <stdlib.h>
#include <string.h>

#include "base/json_data.h"
#include "tokenizer/messages.h"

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
                             bool adds_bos, bt_token_list *tokens, bt_error *err)
{
    BT_TRY(err, require_tokenizer(engine, err));
    int32_t end = bt_tokenizer_eos(engine->tokenizer);
    if ((adds_bos ? bt_tokenizer_encode_with_bos
                  : bt_tokenizer_encode)(engine->tokenizer, text, length, tokens, err) != BT_OK)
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
        return encode_text(engine, json_string_value(prompt), json_string_length(prompt), true,
                           tokens, err);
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

bool bt_prompt_takes_tools(const bt_engine *engine)
{
    return engine->tokenizer && engine->chat_refusal.status == BT_OK &&
           bt_chat_mentions(&engine->chat, "tools");
}

static bt_status convert(const json_t *value, bt_bump_arena *arena, bt_var *out, bt_error *err)
{
    *out = (bt_var){0};
    if (!value)
        return BT_OK;
    char *text = json_dumps(value, JSON_ENCODE_ANY);
    bt_status status = text ? bt_json_parse_once(text, strlen(text), arena, out, err)
                            : BT_FAIL(err, BT_BAD_INPUT, "the prompt: the text is not UTF-8");
    free(text);
    return status;
}

/* The built-in layouts have only three roles. OpenAI's "developer" is "system" to a template that
 * does not know it. */
static bt_status read_message(const bt_chat *chat, bt_bump_arena *arena, bt_var *message,
                              bt_error *err)
{
    bt_var role = bt_var_get(*message, "role");
    bool is_developer = bt_var_is(role, "developer");
    bool is_basic = is_developer || bt_var_is(role, "system") || bt_var_is(role, "user") ||
                    bt_var_is(role, "assistant");
    if (!is_basic && (chat->is_built_in || role.kind != BT_VAR_STRING))
        return BT_FAIL(err, BT_BAD_INPUT, "its role must be system, user or assistant");
    if (is_developer && !bt_chat_mentions(chat, "developer") &&
        !bt_var_put(arena, message, BT_VAR_LITERAL("role"), BT_VAR_LITERAL("system")))
        return BT_OUT_OF_MEMORY(err);
    return bt_message_read(*message, (bt_message_options){.keeps_parts = chat->reads_parts}, arena,
                           message, err);
}

static bool has_arguments_as_text(const json_t *messages)
{
    size_t i, j;
    const json_t *message, *call;
    json_array_foreach(messages, i, message)
        json_array_foreach(json_object_get(message, "tool_calls"), j, call)
            if (json_is_string(json_object_get(json_object_get(call, "function"), "arguments")))
                return true;
    return false;
}

/* Clients send a call's arguments back as the string that they were given. Many templates would
 * quote that again, and so show the model a call that it did not write. */
static bool render_with_parsed_arguments(const bt_chat *chat, bt_conversation conversation,
                                         bt_bump_arena *arena, bt_jinja_output *output)
{
    return bt_messages_adapt(arena, &conversation.messages) &&
           bt_chat_render(chat, &conversation, true, arena, output, &(bt_error){0}) == BT_OK;
}

static bt_status render(const bt_engine *engine, const json_t *messages, const json_t *tools,
                        const json_t *arguments, bt_bump_arena *arena, bt_jinja_output *output,
                        bt_error *err)
{
    if (json_array_size(messages) == 0)
        return BT_FAIL(err, BT_BAD_INPUT, "messages must be a list of {\"role\", \"content\"}");
    if (arguments && !json_is_object(arguments))
        return BT_FAIL(err, BT_BAD_INPUT, "chat_template_kwargs must be an object");
    bt_chat chat = engine->chat;
    localtime_r(&(time_t){time(NULL)}, &chat.now);
    bt_conversation conversation = {0};
    BT_TRY(err, convert(messages, arena, &conversation.messages, err));
    BT_TRY(err, convert(arguments, arena, &conversation.arguments, err));
    BT_TRY(err, convert(json_is_array(tools) && !json_array_size(tools) ? NULL : tools, arena,
                        &conversation.tools, err));
    BT_TRY(err, bt_tools_read(conversation.tools, arena, &conversation.tools, err));
    for (size_t i = 0; i < conversation.messages.count; i++)
        if (read_message(&chat, arena, (bt_var *)conversation.messages.object + i, err) != BT_OK)
            return bt_error_prefix(err, "messages[%zu]", i);
    if (has_arguments_as_text(messages) &&
        render_with_parsed_arguments(&chat, conversation, arena, output))
        return BT_OK;
    return bt_chat_render_adapting(&chat, &conversation, true, arena, output, err);
}

/* The template writes the BOS, if the model has one. */
bt_status bt_prompt_encode_chat(const bt_engine *engine, const json_t *messages,
                                const json_t *tools, const json_t *arguments, bt_token_list *tokens,
                                bt_error *err)
{
    BT_TRY(err, require_tokenizer(engine, err));
    if (engine->chat_refusal.status != BT_OK)
        return (*err = engine->chat_refusal).status;
    bt_bump_arena arena = {0};
    bt_jinja_output output = {0};
    bt_status status = render(engine, messages, tools, arguments, &arena, &output, err);
    if (status == BT_OK)
        status = encode_text(engine, output.text.items, output.text.count, false, tokens, err);
    bt_jinja_output_release(&output);
    bt_bump_release(&arena);
    return status;
}
