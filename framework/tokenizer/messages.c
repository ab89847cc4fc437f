#include "tokenizer/messages.h"

#include <strings.h>

#include "base/array.h"
#include "base/json_data.h"

typedef struct {
    bt_bump_arena *arena;
    bt_var message;
    bt_error *err;
} reader;

static const char *const usual_roles[] = {"assistant", "user",     "system", "developer",
                                          "tool",      "function", "ipython"};

static const struct {
    const char *from, *role;
} sharegpt_roles[] = {{"human", "user"},
                      {"gpt", "assistant"},
                      {"chatgpt", "assistant"},
                      {"bard", "assistant"},
                      {"bing", "assistant"},
                      {"model", "assistant"},
                      {"function_call", "assistant"},
                      {"observation", "tool"},
                      {"function_response", "tool"}};

bool bt_role_is_usual(bt_var role)
{
    for (size_t i = 0; i < BT_COUNT(usual_roles); i++)
        if (bt_var_is(role, usual_roles[i]))
            return true;
    return false;
}

static bool is_word(bt_var text, const char *word)
{
    for (; text.count && *text.text == ' '; text.count--)
        text.text++;
    while (text.count && text.text[text.count - 1] == ' ')
        text.count--;
    return text.count == strlen(word) && strncasecmp(text.text, word, text.count) == 0;
}

/* Templates take any role, so one of the user's own stays as it is. */
static bt_var usual_role(bt_var role, bool is_sharegpt)
{
    for (size_t i = 0; i < BT_COUNT(usual_roles); i++)
        if (is_word(role, usual_roles[i]))
            return bt_var_text(usual_roles[i]);
    for (size_t i = 0; is_sharegpt && i < BT_COUNT(sharegpt_roles); i++)
        if (is_word(role, sharegpt_roles[i].from))
            return bt_var_text(sharegpt_roles[i].role);
    return role;
}

static bt_status put(reader *r, const char *key, bt_var value)
{
    return bt_var_put(r->arena, &r->message, bt_var_text(key), value) ? BT_OK
                                                                      : BT_OUT_OF_MEMORY(r->err);
}

/* A value that is given as it is, or as a JSON string. */
static bt_status unquote(bt_var given, const char *key, bt_bump_arena *arena, bt_var *out,
                         bt_error *err)
{
    *out = given;
    if (given.kind == BT_VAR_STRING && !given.count)
        *out = (bt_var){0};
    else if (given.kind == BT_VAR_STRING &&
             bt_json_parse_once(given.text, given.count, arena, out, err) != BT_OK)
        return bt_error_prefix(err, "the string in \"%s\"", key);
    return BT_OK;
}

static bool is_list_of_dicts(bt_var list)
{
    for (size_t i = 0; list.kind == BT_VAR_LIST && i < list.count; i++)
        if (list.items[i].kind != BT_VAR_DICT)
            return false;
    return list.kind == BT_VAR_LIST;
}

bt_status bt_tools_read(bt_var given, bt_bump_arena *arena, bt_var *tools, bt_error *err)
{
    BT_TRY(err, unquote(given, "tools", arena, tools, err));
    if (bt_var_is_given(*tools) && !is_list_of_dicts(*tools))
        return BT_FAIL(err, BT_BAD_INPUT,
                       "\"tools\" must be a list of JSON schemas, or a string that holds one");
    return BT_OK;
}

/* Appends one call or a list of them. A bare {"name", "arguments"} is wrapped as OpenAI has it. */
static bt_status add_tool_calls(reader *r, bt_var given)
{
    bt_var call, old = bt_var_get(r->message, "tool_calls");
    BT_TRY(r->err, unquote(given, "tool_call", r->arena, &call, r->err));
    bt_var calls = call.kind == BT_VAR_LIST ? call : bt_var_list(&call, 1);
    if (!is_list_of_dicts(calls))
        return BT_FAIL(r->err, BT_BAD_INPUT,
                       "a tool call must be an object with \"name\" and \"arguments\"");
    size_t count = (size_t)old.count + calls.count;
    bt_var *items = bt_var_allocate(r->arena, count + 4 * (size_t)calls.count);
    if (!items)
        return BT_OUT_OF_MEMORY(r->err);
    for (size_t i = 0; i < old.count; i++)
        items[i] = old.items[i];
    for (size_t i = 0; i < calls.count; i++) {
        const bt_var wrapper[] = {BT_VAR_LITERAL("type"), BT_VAR_LITERAL("function"),
                                  BT_VAR_LITERAL("function"), calls.items[i]};
        items[old.count + i] =
            bt_var_get(calls.items[i], "function").kind
                ? calls.items[i]
                : bt_var_dict(memcpy(items + count + 4 * i, wrapper, sizeof wrapper), 2);
    }
    return put(r, "tool_calls", bt_var_list(items, count));
}

static bt_status put_joined(reader *r, const char *key, const bt_var *texts, size_t count)
{
    size_t size = count;
    for (size_t i = 0; i < count; i++)
        size += texts[i].count;
    char *joined = bt_bump_allocate(r->arena, size), *at = joined;
    if (!joined)
        return BT_OUT_OF_MEMORY(r->err);
    for (size_t i = 0; i < count; i++)
        at = mempcpy(mempcpy(at, "\n", i > 0), texts[i].text, texts[i].count);
    return put(r, key, bt_var_string(joined, (size_t)(at - joined)));
}

static bt_status put_parts(reader *r, bt_var *texts, size_t count)
{
    for (size_t i = 0; i < count; i++) {
        const bt_var entries[] = {BT_VAR_LITERAL("type"), BT_VAR_LITERAL("text"),
                                  BT_VAR_LITERAL("text"), texts[i]};
        bt_var *copy = bt_var_allocate(r->arena, BT_COUNT(entries));
        if (!copy)
            return BT_OUT_OF_MEMORY(r->err);
        texts[i] = bt_var_dict(memcpy(copy, entries, sizeof entries), 2);
    }
    return put(r, "content", bt_var_list(texts, count));
}

static bt_var first_given(bt_var dict, const char *const *keys)
{
    while (keys[1] && !bt_var_is_given(bt_var_get(dict, *keys)))
        keys++;
    return bt_var_get(dict, *keys);
}

static bt_status read_parts(reader *r, bt_var parts, bool keeps_parts)
{
    bt_var *texts = bt_var_allocate(r->arena, 2 * (size_t)parts.count);
    if (!texts)
        return BT_OUT_OF_MEMORY(r->err);
    bt_var *thoughts = texts + parts.count;
    size_t text_count = 0, thought_count = 0;
    for (size_t i = 0; i < parts.count; i++) {
        bt_var part = parts.items[i], type = bt_var_get(part, "type");
        bt_var value = part.kind == BT_VAR_STRING
                           ? part
                           : first_given(part, (const char *[]){"text", "value", "thinking",
                                                                "tool_call", NULL});
        bool is_text = !bt_var_is_given(type) || bt_var_is(type, "text") ||
                       bt_var_is(type, "input_text") || bt_var_is(type, "output_text");
        if (bt_var_is(type, "tool_call"))
            BT_TRY(r->err, add_tool_calls(r, value));
        else if (value.kind == BT_VAR_STRING && is_text)
            texts[text_count++] = value;
        else if (value.kind == BT_VAR_STRING &&
                 (bt_var_is(type, "reasoning") || bt_var_is(type, "thinking")))
            thoughts[thought_count++] = value;
        else
            return BT_FAIL(r->err, BT_BAD_INPUT,
                           "its content must be a string, or parts of the type text, reasoning or "
                           "tool_call; images and audio are not supported");
    }
    if (thought_count)
        BT_TRY(r->err, put_joined(r, "reasoning_content", thoughts, thought_count));
    return keeps_parts && text_count > 1 ? put_parts(r, texts, text_count)
                                         : put_joined(r, "content", texts, text_count);
}

static bt_status copy_given_keys(reader *r, bt_var given, bool is_sharegpt)
{
    bt_var *entries = bt_var_allocate(r->arena, 2 * (size_t)given.count);
    if (!entries)
        return BT_OUT_OF_MEMORY(r->err);
    r->message = bt_var_dict(entries, 0);
    for (size_t i = 0; i < given.count; i++) {
        bt_var key = given.items[2 * i], value = given.items[2 * i + 1];
        if (is_sharegpt)
            key = bt_var_is(key, "from")    ? BT_VAR_LITERAL("role")
                  : bt_var_is(key, "value") ? BT_VAR_LITERAL("content")
                                            : key;
        if (bt_var_is(key, "tool_calls"))
            BT_TRY(r->err, unquote(value, "tool_calls", r->arena, &value, r->err));
        if (!bt_var_is_given(value))
            continue;
        if (bt_var_is(key, "tool_calls") && !is_list_of_dicts(value))
            return BT_FAIL(r->err, BT_BAD_INPUT, "\"tool_calls\" must be a list of objects");
        *entries++ = key;
        *entries++ = bt_var_is(key, "role") && value.kind == BT_VAR_STRING
                         ? usual_role(value, is_sharegpt)
                         : value;
        r->message.count++;
    }
    return BT_OK;
}

bt_status bt_message_read(bt_var given, bt_message_options options, bt_bump_arena *arena,
                          bt_var *message, bt_error *err)
{
    reader r = {arena, .err = err};
    bt_var from = bt_var_get(given, "from");
    bool is_sharegpt = options.takes_sharegpt && from.kind == BT_VAR_STRING &&
                       !bt_var_is_given(bt_var_get(given, "role"));
    if (given.kind == BT_VAR_DICT)
        BT_TRY(err, copy_given_keys(&r, given, is_sharegpt));
    bt_var role = bt_var_get(r.message, "role"), content = bt_var_get(r.message, "content");
    bool is_tool_result =
        bt_var_is(role, "tool") &&
        (content.kind == BT_VAR_DICT || (content.kind == BT_VAR_LIST && content.count &&
                                         !bt_var_get(*content.items, "type").kind));
    bt_var reasoning = first_given(
        r.message, (const char *[]){"reasoning_content", "thinking", "reasoning", NULL});
    if (role.kind != BT_VAR_STRING ||
        (!content.kind && !reasoning.kind && !bt_var_get(r.message, "tool_calls").count))
        return BT_FAIL(err, BT_BAD_INPUT,
                       "each message needs the strings \"role\" and \"content\"");
    if (is_sharegpt && is_word(from, "function_call")) {
        BT_TRY(err, add_tool_calls(&r, content));
        BT_TRY(err, put(&r, "content", BT_VAR_LITERAL("")));
    } else if (content.kind && content.kind != BT_VAR_STRING && !is_tool_result) {
        BT_TRY(err, read_parts(&r, content.kind == BT_VAR_LIST ? content : bt_var_list(&content, 1),
                               options.keeps_parts));
    }
    reasoning = first_given(r.message,
                            (const char *[]){"reasoning_content", "thinking", "reasoning", NULL});
    if (reasoning.kind)
        BT_TRY(err, put(&r, "reasoning_content", reasoning));
    if (reasoning.kind && !bt_var_get(r.message, "thinking").kind)
        BT_TRY(err, put(&r, "thinking", reasoning));
    *message = r.message;
    return BT_OK;
}

static bt_var *copy_list(bt_bump_arena *arena, bt_var *list)
{
    bt_var *items = bt_var_allocate(arena, list->count);
    for (size_t i = 0; items && i < list->count; i++)
        items[i] = list->items[i];
    *list = bt_var_list(items, list->count);
    return items;
}

static bool parse_arguments(bt_bump_arena *arena, bt_var *call)
{
    bt_var function = bt_var_get(*call, "function"), arguments = bt_var_get(*call, "arguments"),
           parsed;
    if (function.kind == BT_VAR_DICT)
        return parse_arguments(arena, &function) &&
               bt_var_put(arena, call, BT_VAR_LITERAL("function"), function);
    if (arguments.kind != BT_VAR_STRING ||
        bt_json_parse_once(arguments.text, arguments.count, arena, &parsed, &(bt_error){0}) !=
            BT_OK)
        return true;
    return bt_var_put(arena, call, BT_VAR_LITERAL("arguments"), parsed);
}

bool bt_messages_adapt(bt_bump_arena *arena, bt_var *messages)
{
    bt_var *items = copy_list(arena, messages);
    for (size_t i = 0; items && i < messages->count; i++) {
        bt_var calls = bt_var_get(items[i], "tool_calls");
        bt_var *call = copy_list(arena, &calls);
        bool ok =
            call && (bt_var_get(items[i], "content").kind ||
                     bt_var_put(arena, &items[i], BT_VAR_LITERAL("content"), BT_VAR_LITERAL("")));
        for (size_t j = 0; ok && j < calls.count; j++)
            ok = parse_arguments(arena, &call[j]);
        if (!ok ||
            (calls.count && !bt_var_put(arena, &items[i], BT_VAR_LITERAL("tool_calls"), calls)))
            return false;
    }
    return items != NULL;
}
