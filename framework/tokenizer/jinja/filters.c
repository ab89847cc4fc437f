/* The filters that take one value. */
#include <errno.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/text.h"
#include "tokenizer/jinja/builtins.h"

static const jinja_arguments no_arguments;

static bt_var text_of(const jinja_call *call)
{
    return bt_jinja_str(call->c, call->self);
}

static bt_var mark_safe(const jinja_call *call)
{
    return jinja_flagged(text_of(call), JINJA_IS_MARKUP);
}

static bt_var escape(const jinja_call *call)
{
    return bt_jinja_escape(call->c, call->self);
}

static bt_var trim(const jinja_call *call)
{
    return bt_jinja_strip(call->c, text_of(call), call->given[0], JINJA_LEFT | JINJA_RIGHT);
}

static bt_var like_method(const jinja_call *call)
{
    return bt_jinja_call_string_method(call->c, text_of(call), call->name, &no_arguments);
}

static bt_var replace(const jinja_call *call)
{
    bt_var given[] = {bt_jinja_str(call->c, call->given[0]), bt_jinja_str(call->c, call->given[1]),
                      call->given[2]};
    return bt_jinja_call_string_method(call->c, jinja_flagged(text_of(call), 0), call->name,
                                       &(jinja_arguments){.positional = {given, .count = 3}});
}

/* Unlike str.title(), a word starts only after whitespace, a hyphen or an opening bracket. */
static bt_var title(const jinja_call *call)
{
    bt_var text = text_of(call);
    jinja_buffer out = {0};
    bool starts_word = true;
    for (size_t at = 0, size; at < text.count; at += size) {
        int32_t code;
        size = bt_utf8_next(text.text + at, text.count - at, &code);
        bt_var changed = bt_jinja_call_string_method(call->c, bt_var_string(text.text + at, size),
                                                     bt_var_text(starts_word ? "upper" : "lower"),
                                                     &no_arguments);
        bt_jinja_write(call->c, &out, changed.text, changed.count);
        starts_word = bt_jinja_is_space(code) || (code && code < 0x80 && strchr("-({[<", code));
    }
    return jinja_string_of(out);
}

static bt_var indent(const jinja_call *call)
{
    jinja_context *c = call->c;
    bt_var width = call->given[0].kind == BT_VAR_UNDEFINED ? bt_var_int(4) : call->given[0];
    bt_var margin = width.kind == BT_VAR_STRING
                        ? width
                        : bt_jinja_binary(c, BT_VAR_LITERAL("*"), BT_VAR_LITERAL(" "), width);
    bt_var text = bt_jinja_binary(c, BT_VAR_LITERAL("+"), call->self, BT_VAR_LITERAL("\n"));
    bt_var lines =
        bt_jinja_call_string_method(c, text, BT_VAR_LITERAL("splitlines"), &no_arguments);
    jinja_buffer out = {0};
    for (size_t i = 0; i < lines.count; i++) {
        bt_jinja_write(c, &out, "\n", i > 0);
        if (i ? lines.items[i].count || bt_jinja_truth(call->given[2])
              : bt_jinja_truth(call->given[1]))
            bt_jinja_write(c, &out, margin.text, margin.count);
        bt_jinja_write(c, &out, lines.items[i].text, lines.items[i].count);
    }
    return jinja_string_of(out);
}

static bt_var format(const jinja_call *call)
{
    bt_var values = jinja_flagged(jinja_list_of(call->arguments->positional), JINJA_IS_TUPLE);
    return bt_jinja_binary(call->c, BT_VAR_LITERAL("%"), text_of(call), values);
}

static bt_var tojson(const jinja_call *call)
{
    return bt_jinja_json(call->c, call->self, call->arguments);
}

static bt_var or_default(const jinja_call *call)
{
    bool is_missing = call->self.kind == BT_VAR_UNDEFINED ||
                      (bt_jinja_truth(call->given[1]) && !bt_jinja_truth(call->self));
    bool has_default = call->arguments->positional.count || call->given[0].kind != BT_VAR_UNDEFINED;
    return !is_missing ? call->self : has_default ? call->given[0] : BT_VAR_LITERAL("");
}

static bt_var length(const jinja_call *call)
{
    return bt_var_int((int64_t)bt_jinja_length(call->c, call->self));
}

/* The number that Python's int() or float() reads in a value; else none. */
static bt_var parse_number(jinja_context *c, bt_var value)
{
    if (value.kind == BT_VAR_UNDEFINED)
        bt_jinja_reject(c, "a number", value);
    if (value.kind != BT_VAR_STRING)
        return jinja_is_number(value) ? value : JINJA_NONE;
    value = bt_jinja_strip(c, value, JINJA_NONE, JINJA_LEFT | JINJA_RIGHT);
    jinja_buffer text = {0};
    bt_jinja_write(c, &text, value.text, value.count);
    bt_jinja_write(c, &text, "", 1);
    if (!value.count || strpbrk(text.bytes, "xX("))
        return JINJA_NONE;
    char *end;
    errno = 0;
    bt_var number = bt_var_int(strtoll(text.bytes, &end, 10));
    if (errno || end != text.bytes + value.count)
        number = jinja_float(strtod(text.bytes, &end));
    return end == text.bytes + value.count ? number : JINJA_NONE;
}

static bt_var to_int(const jinja_call *call)
{
    bt_var number = parse_number(call->c, call->self);
    if (number.kind == BT_VAR_NONE || !isfinite(jinja_real(number)))
        return call->given[0].kind == BT_VAR_UNDEFINED ? bt_var_int(0) : call->given[0];
    if (number.kind == BT_VAR_FLOAT && fabs(number.real) >= 0x1p63)
        bt_jinja_fail(call->c, "integers above 64 bits are not supported");
    return bt_var_int(number.kind == BT_VAR_FLOAT ? (int64_t)number.real : number.integer);
}

static bt_var to_float(const jinja_call *call)
{
    bt_var number = parse_number(call->c, call->self);
    if (number.kind == BT_VAR_NONE)
        return call->given[0].kind == BT_VAR_UNDEFINED ? jinja_float(0) : call->given[0];
    return jinja_float(jinja_real(number));
}

static bt_var absolute(const jinja_call *call)
{
    bool is_negative = bt_jinja_less(call->c, call->self, bt_var_int(0));
    return bt_jinja_binary(call->c, BT_VAR_LITERAL("*"), call->self,
                           bt_var_int(is_negative ? -1 : 1));
}

static bt_var round_to(const jinja_call *call)
{
    int64_t digits = call->given[0].kind == BT_VAR_UNDEFINED
                         ? 0
                         : bt_jinja_integer(call->c, "round", call->given[0]);
    if (!jinja_is_number(call->self) || digits < 0 || digits > 30)
        bt_jinja_fail(call->c, "round with these arguments is not supported");
    char text[400];
    snprintf(text, sizeof text, "%.*f", (int)digits, jinja_real(call->self));
    bt_jinja_spend(call->c, 64);
    return jinja_is_integer(call->self) ? bt_var_int(call->self.integer)
                                        : jinja_float(strtod(text, NULL));
}

static const jinja_builtin filters[] = {
    {"trim", "chars", trim, 0},
    {"length", "", length, 0},
    {"count", "", length, 0},
    {"tojson", NULL, tojson, 0},
    {"default", "default_value boolean", or_default, 0},
    {"d", "default_value boolean", or_default, 0},
    {"string", "", text_of, 0},
    {"safe", "", mark_safe, 0},
    {"escape", "", escape, 0},
    {"e", "", escape, 0},
    {"lower", "", like_method, 0},
    {"upper", "", like_method, 0},
    {"capitalize", "", like_method, 0},
    {"title", "", title, 0},
    {"replace", "old new count", replace, 0},
    {"indent", "width first blank", indent, 0},
    {"format", NULL, format, 0},
    {"int", "default", to_int, 0},
    {"float", "default", to_float, 0},
    {"abs", "", absolute, 0},
    {"round", "precision", round_to, 0},
    {0},
};

bt_var bt_jinja_apply_filter(jinja_context *c, bt_var name, bt_var value,
                             const jinja_arguments *arguments)
{
    bt_var result;
    jinja_call call = {c, name, value, .arguments = arguments};
    if (!bt_jinja_dispatch(filters, call, &result) &&
        !bt_jinja_dispatch(bt_jinja_sequence_filters, call, &result))
        bt_jinja_fail(c, "the filter %.*s is not supported", JINJA_SHOWN(name));
    return result;
}
