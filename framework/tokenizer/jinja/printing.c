/* Values as text, byte for byte as Python's str(), repr() and json.dumps() write them. */
#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <utf8proc.h>

#include "base/text.h"
#include "tokenizer/jinja/values.h"

typedef struct {
    jinja_context *c;
    jinja_buffer out;
    bool json, ascii, sorts_keys;
    bt_var indent, item_separator, key_separator;
} printer;

static void put(printer *p, const char *text)
{
    bt_jinja_write_text(p->c, &p->out, text);
}

static void put_string(printer *p, bt_var string)
{
    bt_jinja_write(p->c, &p->out, string.text, string.count);
}

static BT_PRINTF(2) void put_formatted(printer *p, const char *format, ...)
{
    char text[64];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    bt_jinja_spend(p->c, 4);
    put(p, text);
}

/* The fewest digits that read back as the same number. */
static void print_float(printer *p, double real)
{
    if (!isfinite(real)) {
        put(p, real < 0 ? "-" : "");
        put(p, isnan(real) ? (p->json ? "NaN" : "nan") : (p->json ? "Infinity" : "inf"));
        return;
    }
    char text[32];
    int decimals = 0;
    while (snprintf(text, sizeof text, "%.*e", decimals, real) > 0 && strtod(text, NULL) != real)
        decimals++;
    bt_jinja_spend(p->c, 16 * (size_t)(decimals + 1));
    int exponent = (int)strtol(strchr(text, 'e') + 1, NULL, 10);
    if (exponent < -4 || exponent >= 16)
        put(p, text);
    else
        put_formatted(p, "%.*f", BT_MAX(decimals - exponent, 1), real);
}

static bool is_printable(int32_t character)
{
    utf8proc_category_t category = utf8proc_category(character);
    return character == ' ' ||
           (category != UTF8PROC_CATEGORY_CN && category < UTF8PROC_CATEGORY_ZS);
}

static void print_escape(printer *p, int32_t character)
{
    const char *codes = p->json ? "\"\\\n\r\t\b\f" : "'\\\n\r\t",
               *names = p->json ? "\"\\nrtbf" : "'\\nrt";
    const char *known = character && character < 0x80 ? strchr(codes, character) : NULL;
    unsigned code = (unsigned)character;
    if (known)
        bt_jinja_write(p->c, &p->out, (char[]){'\\', names[known - codes]}, 2);
    else if (p->json && code > 0xffff)
        put_formatted(p, "\\u%04x\\u%04x", 0xd800 + ((code - 0x10000) >> 10),
                      0xdc00 + (code & 0x3ff));
    else
        put_formatted(p,
                      !p->json && code < 0x100 ? "\\x%02x"
                      : code <= 0xffff         ? "\\u%04x"
                                               : "\\U%08x",
                      code);
}

static void print_quoted(printer *p, bt_var string)
{
    bool prefers_double =
        memchr(string.text, '\'', string.count) && !memchr(string.text, '"', string.count);
    const char *quote = p->json || prefers_double ? "\"" : "'";
    size_t done = 0;
    bt_jinja_spend(p->c, string.count / 4);
    put(p, quote);
    for (size_t at = 0, size; at < string.count; at += size) {
        int32_t character;
        size = bt_utf8_next(string.text + at, string.count - at, &character);
        bool is_plain = character >= ' ' && character != *quote && character != '\\' &&
                        (character < 0x7f || (p->json ? !p->ascii : is_printable(character)));
        if (is_plain)
            continue;
        put_string(p, bt_var_string(string.text + done, at - done));
        print_escape(p, character);
        done = at + size;
    }
    put_string(p, bt_var_string(string.text + done, string.count - done));
    put(p, quote);
}

static void print_value(printer *p, bt_var value, size_t level);

static void start_line(printer *p, size_t level)
{
    if (p->indent.kind != BT_VAR_STRING)
        return;
    put(p, "\n");
    bt_jinja_spend(p->c, level);
    for (size_t i = 0; i < level; i++)
        put_string(p, p->indent);
}

static void print_entry(printer *p, bt_var pair, size_t level)
{
    bt_var key = pair.items[0];
    if (p->json && key.kind > BT_VAR_STRING)
        bt_jinja_reject(p->c, "a key of JSON", key);
    const char *quote = p->json && key.kind != BT_VAR_STRING ? "\"" : "";
    put(p, quote);
    print_value(p, key, level);
    put(p, quote);
    put_string(p, p->key_separator);
    print_value(p, pair.items[1], level);
}

static void print_container(printer *p, bt_var value, size_t level)
{
    bool is_dict = value.kind == BT_VAR_DICT, is_tuple = !p->json && value.flags & JINJA_IS_TUPLE;
    bt_var items = is_dict ? bt_jinja_dict_items(p->c, value) : value;
    if (is_dict && p->sorts_keys)
        bt_jinja_sort(p->c, items.object, bt_jinja_iterate(p->c, value).items, items.count, false);
    put(p, is_dict ? "{" : is_tuple ? "(" : "[");
    for (size_t i = 0; i < items.count; i++) {
        if (i)
            put_string(p, p->item_separator);
        start_line(p, level + 1);
        (is_dict ? print_entry : print_value)(p, items.items[i], level + 1);
    }
    if (items.count)
        start_line(p, level);
    put(p, is_dict ? "}" : !is_tuple ? "]" : items.count == 1 ? ",)" : ")");
}

static void print_value(printer *p, bt_var value, size_t level)
{
    bt_jinja_descend(p->c);
    if (value.kind == BT_VAR_UNDEFINED && !p->json)
        put(p, "Undefined");
    else if (value.kind == BT_VAR_NONE)
        put(p, p->json ? "null" : "None");
    else if (value.kind == BT_VAR_BOOL)
        put(p, value.integer ? (p->json ? "true" : "True") : (p->json ? "false" : "False"));
    else if (value.kind == BT_VAR_INT)
        put_formatted(p, "%" PRId64, value.integer);
    else if (value.kind == BT_VAR_FLOAT)
        print_float(p, value.real);
    else if (value.kind == BT_VAR_STRING && (p->json || !value.flags))
        print_quoted(p, value);
    else if (value.kind == BT_VAR_DICT ||
             (value.kind == BT_VAR_LIST && !(value.flags & ~JINJA_IS_TUPLE)))
        print_container(p, value, level);
    else
        bt_jinja_reject(p->c, p->json ? "tojson" : "printing", value);
    p->c->depth--;
}

bt_var bt_jinja_repr(jinja_context *c, bt_var value)
{
    printer p = {c, .item_separator = BT_VAR_LITERAL(", "), .key_separator = BT_VAR_LITERAL(": ")};
    print_value(&p, value, 0);
    return jinja_string_of(p.out);
}

bt_var bt_jinja_str(jinja_context *c, bt_var value)
{
    if (value.kind == BT_VAR_UNDEFINED)
        return BT_VAR_LITERAL("");
    return value.kind == BT_VAR_STRING ? value : bt_jinja_repr(c, value);
}

bt_var bt_jinja_json(jinja_context *c, bt_var value, const jinja_arguments *arguments)
{
    bt_var options[4] = {{0}};
    bt_jinja_bind(c, BT_VAR_LITERAL("tojson"), arguments,
                  "ensure_ascii indent separators sort_keys", options);
    printer p = {
        c,          .json = true,         bt_jinja_truth(options[0]), bt_jinja_truth(options[3]),
        options[1], BT_VAR_LITERAL(", "), BT_VAR_LITERAL(": ")};
    if (bt_var_is_given(p.indent) && p.indent.kind != BT_VAR_STRING)
        p.indent = bt_jinja_binary(c, BT_VAR_LITERAL("*"), BT_VAR_LITERAL(" "), p.indent);
    if (p.indent.kind == BT_VAR_STRING)
        p.item_separator = BT_VAR_LITERAL(",");
    if (bt_var_is_given(options[2])) {
        p.item_separator = bt_jinja_require_string(
            c, "separators", bt_jinja_subscript(c, options[2], bt_var_int(0)));
        p.key_separator = bt_jinja_require_string(c, "separators",
                                                  bt_jinja_subscript(c, options[2], bt_var_int(1)));
    }
    print_value(&p, value, 0);
    return jinja_string_of(p.out);
}

bt_var bt_jinja_escape(jinja_context *c, bt_var value)
{
    static const char special[] = "&<>'\"";
    static const char *const entities[] = {"&amp;", "&lt;", "&gt;", "&#39;", "&#34;"};
    bt_var text = bt_jinja_str(c, value);
    jinja_buffer out = {0};
    if (text.flags & JINJA_IS_MARKUP)
        return text;
    for (size_t at = 0; at < text.count; at++) {
        const char *found = text.text[at] ? strchr(special, text.text[at]) : NULL;
        bt_jinja_write(c, &out, found ? entities[found - special] : text.text + at,
                       found ? strlen(entities[found - special]) : 1);
    }
    return jinja_flagged(jinja_string_of(out), JINJA_IS_MARKUP);
}
