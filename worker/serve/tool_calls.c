#include "worker/serve/tool_calls.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>

/* Each marker may start a parse that runs to the reply's end, so the failures are bounded. */
enum { MALFORMED_CALLS_MAX = 64 };

typedef struct {
    const char *text;
    size_t length;
} span;

typedef struct {
    span rest;
    const json_t *tools;
    json_t *calls;
} parser;

struct bt_tool_syntax {
    const char *clue;         /* in the template's source */
    const char *marker;       /* before a call, or a list of them */
    bool (*parse)(parser *p); /* what follows the marker */
    bool may_be_bare;         /* a reply that starts with a JSON object needs no marker */
};

static void advance(span *s, size_t count)
{
    *s = (span){s->text + count, s->length - count};
}

static void skip_space(span *s)
{
    while (s->length && isspace((unsigned char)*s->text))
        advance(s, 1);
}

static size_t without_last_space(span s)
{
    while (s.length && isspace((unsigned char)s.text[s.length - 1]))
        s.length--;
    return s.length;
}

static bool starts_with(span s, const char *word)
{
    return s.length >= strlen(word) && memcmp(s.text, word, strlen(word)) == 0;
}

static bool take(span *s, const char *word)
{
    span after = *s;
    skip_space(&after);
    if (!starts_with(after, word))
        return false;
    advance(&after, strlen(word));
    *s = after;
    return true;
}

static bool take_until(span *s, const char *word, span *before)
{
    const char *found = memmem(s->text, s->length, word, strlen(word));
    if (!found)
        return false;
    *before = (span){s->text, (size_t)(found - s->text)};
    advance(s, before->length + strlen(word));
    return true;
}

/* Gives a JSON value's own text, so that its numbers reach the client as the model wrote them. */
static bool take_json(span *s, span *value)
{
    skip_space(s);
    json_error_t end;
    json_t *parsed = json_loadb(
        s->text, s->length,
        JSON_DECODE_ANY | JSON_DISABLE_EOF_CHECK | JSON_DECODE_INT_AS_REAL | JSON_ALLOW_NUL, &end);
    bool is_valid = parsed != NULL;
    json_decref(parsed);
    *value = (span){s->text, is_valid ? (size_t)end.position : 0};
    advance(s, value->length);
    return is_valid;
}

static json_t *decode(span value)
{
    return value.length ? json_loadb(value.text, value.length, JSON_DECODE_ANY, NULL) : NULL;
}

static json_t *string_of(span s)
{
    return json_stringn(s.text, s.length);
}

/* Takes over both values. */
static bool add_call(parser *p, json_t *name, json_t *arguments)
{
    const char *text = json_string_value(name);
    bool is_added = text && *text && !strpbrk(text, "\n<>{}") &&
                    json_array_append_new(
                        p->calls, json_pack("{sO sO}", "name", name, "arguments", arguments)) == 0;
    json_decref(name);
    json_decref(arguments);
    return is_added;
}

static bool parse_object(parser *p)
{
    span name = {0}, arguments = {0}, key, value;
    if (!take(&p->rest, "{"))
        return false;
    do {
        if (!take_json(&p->rest, &key) || !take(&p->rest, ":") || !take_json(&p->rest, &value))
            return false;
        if (starts_with(key, "\"name\""))
            name = value;
        else if (starts_with(key, "\"arguments\"") || starts_with(key, "\"parameters\""))
            arguments = value;
    } while (take(&p->rest, ","));
    bool is_quoted = starts_with(arguments, "\"");
    return take(&p->rest, "}") && (is_quoted || starts_with(arguments, "{")) &&
           add_call(p, decode(name), is_quoted ? decode(arguments) : string_of(arguments));
}

static bool is_string_parameter(const json_t *tools, span function, span parameter)
{
    size_t index;
    const json_t *tool;
    json_array_foreach(tools, index, tool) {
        const json_t *inner = json_object_get(tool, "function"), *own = inner ? inner : tool;
        const json_t *name = json_object_get(own, "name");
        if (!json_is_string(name) || json_string_length(name) != function.length ||
            !starts_with(function, json_string_value(name)))
            continue;
        const json_t *properties =
            json_object_get(json_object_get(own, "parameters"), "properties");
        const json_t *type =
            json_object_get(json_object_getn(properties, parameter.text, parameter.length), "type");
        const char *first = json_string_value(json_is_array(type) ? json_array_get(type, 0) : type);
        return first && strcmp(first, "string") == 0;
    }
    return false;
}

static bool append_quoted(bt_text *out, span s)
{
    json_t *string = string_of(s);
    char *text = json_dumps(string, JSON_ENCODE_ANY);
    bool is_added = text && bt_text_append(out, text, strlen(text));
    free(text);
    json_decref(string);
    return is_added;
}

/* Templates write a value that is not a string as JSON, or as Python prints it. */
static bool append_value(bt_text *out, span value, bool is_string)
{
    static const char *const words[][2] = {{"True", "true"}, {"False", "false"}, {"None", "null"}};
    span rest = value, json;
    for (size_t i = 0; !is_string && i < BT_COUNT(words); i++)
        if (value.length == strlen(words[i][0]) && starts_with(value, words[i][0]))
            return bt_text_append(out, words[i][1], strlen(words[i][1]));
    if (!is_string && take_json(&rest, &json) && !without_last_space(rest))
        return bt_text_append(out, json.text, json.length);
    return append_quoted(out, value);
}

static bool parse_parameter(parser *p, span function, bt_text *arguments)
{
    span name, value;
    if (!take_until(&p->rest, ">", &name) || !take_until(&p->rest, "</parameter>", &value))
        return false;
    advance(&value, starts_with(value, "\n"));
    value.length -= value.length && value.text[value.length - 1] == '\n';
    return (arguments->count == 1 || bt_text_append(arguments, ", ", 2)) &&
           append_quoted(arguments, name) && bt_text_append(arguments, ": ", 2) &&
           append_value(arguments, value, is_string_parameter(p->tools, function, name));
}

/* Qwen3-Coder's: NAME><parameter=KEY>VALUE</parameter></function>. */
static bool parse_function_element(parser *p)
{
    span name;
    bt_text arguments = {0};
    bool is_valid = take_until(&p->rest, ">", &name) && BT_PUSH(arguments, '{');
    while (is_valid && take(&p->rest, "<parameter="))
        is_valid = parse_parameter(p, name, &arguments);
    is_valid = is_valid && take(&p->rest, "</function>") && BT_PUSH(arguments, '}') &&
               add_call(p, string_of(name), json_stringn(arguments.items, arguments.count));
    free(arguments.items);
    return is_valid;
}

static bool parse_tagged(parser *p)
{
    return (take(&p->rest, "<function=") ? parse_function_element(p) : parse_object(p)) &&
           take(&p->rest, "</tool_call>");
}

static bool parse_arguments(parser *p, span name)
{
    span arguments;
    return take_json(&p->rest, &arguments) && starts_with(arguments, "{") &&
           add_call(p, string_of(name), string_of(arguments));
}

/* A JSON list of calls, or NAME[ARGS]{...} in Mistral's later models. */
static bool parse_list(parser *p)
{
    span name;
    if (!take(&p->rest, "["))
        return take_until(&p->rest, "[ARGS]", &name) && parse_arguments(p, name);
    do {
        if (!parse_object(p))
            return false;
    } while (take(&p->rest, ","));
    return take(&p->rest, "]");
}

/* function<sep>NAME and a fenced block in DeepSeek-V3; NAME<sep>{...} from V3.1 on. */
static bool parse_deepseek_call(parser *p)
{
    span name;
    if (!take_until(&p->rest, "<｜tool▁sep｜>", &name))
        return false;
    bool is_fenced = !starts_with(p->rest, "{");
    return (!is_fenced || take_until(&p->rest, "\n```json", &name)) && parse_arguments(p, name) &&
           (!is_fenced || take(&p->rest, "```")) && take(&p->rest, "<｜tool▁call▁end｜>");
}

static bool parse_deepseek(parser *p)
{
    while (take(&p->rest, "<｜tool▁call▁begin｜>"))
        if (!parse_deepseek_call(p))
            return false;
    return take(&p->rest, "<｜tool▁calls▁end｜>");
}

static const bt_tool_syntax syntaxes[] = {
    {"<tool_call>", "<tool_call>", parse_tagged, false},
    {"[TOOL_CALLS]", "[TOOL_CALLS]", parse_list, false},
    {"<|tool_call|>", "<|tool_call|>", parse_list, false},
    {"<｜tool▁calls▁begin｜>", "<｜tool▁calls▁begin｜>", parse_deepseek, false},
    {"\"parameters\": ", "<|python_tag|>", parse_object, true},
};

const bt_tool_syntax *bt_tool_syntax_of(const bt_chat *chat)
{
    for (size_t i = 0; i < BT_COUNT(syntaxes); i++)
        if (bt_chat_mentions(chat, syntaxes[i].clue))
            return &syntaxes[i];
    return NULL;
}

static bool is_bare_call(const bt_tool_syntax *syntax, span reply)
{
    return syntax->may_be_bare && take(&reply, "{");
}

size_t bt_tool_syntax_content_end(const bt_tool_syntax *syntax, const char *text, size_t length,
                                  size_t sure)
{
    if (!length || is_bare_call(syntax, (span){text, length}))
        return sure;
    size_t end = sure, marker = strlen(syntax->marker);
    while (end < length && memcmp(text + end, syntax->marker, BT_MIN(marker, length - end)) != 0)
        end++;
    return sure + without_last_space((span){text + sure, end - sure});
}

/* Leaves the parser as it was unless all that follows the marker is well-formed. */
static bool try_parse(const bt_tool_syntax *syntax, parser *p)
{
    parser tried = {p->rest, p->tools, json_array()};
    bool is_valid = syntax->parse(&tried) && json_array_size(tried.calls) &&
                    json_array_extend(p->calls, tried.calls) == 0;
    json_decref(tried.calls);
    if (is_valid)
        p->rest = tried.rest;
    return is_valid;
}

json_t *bt_tool_calls_parse(const bt_tool_syntax *syntax, const json_t *tools, const char *text,
                            size_t length, size_t start, bt_text *content)
{
    parser p = {{length ? text + start : "", length - start}, tools, json_array()};
    for (bool more = !start && is_bare_call(syntax, p.rest); more;)
        more = try_parse(syntax, &p) && take(&p.rest, ";");
    bool has_room = p.calls != NULL;
    span before;
    for (int malformed = 0; has_room && malformed < MALFORMED_CALLS_MAX &&
                            take_until(&p.rest, syntax->marker, &before);) {
        bool is_call = try_parse(syntax, &p);
        malformed += !is_call;
        has_room = bt_text_append(content, before.text,
                                  is_call ? without_last_space(before)
                                          : before.length + strlen(syntax->marker));
    }
    size_t last = json_array_size(p.calls) ? without_last_space(p.rest) : p.rest.length;
    if (has_room && bt_text_append(content, p.rest.text, last))
        return p.calls;
    json_decref(p.calls);
    return NULL;
}
