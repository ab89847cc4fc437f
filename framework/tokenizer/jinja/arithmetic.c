/* The binary operators, on numbers, strings and lists. */
#include <math.h>

#include "base/array.h"
#include "tokenizer/jinja/values.h"

/* `a` so many times, and then `b`. Both are strings, or both lists. */
static bt_var concatenate(jinja_context *c, bt_var a, int64_t times, bt_var b)
{
    size_t unit = a.kind == BT_VAR_STRING ? 1 : sizeof(bt_var);
    size_t copies = a.count ? (size_t)BT_MAX(0, BT_MIN(times, 1 << 28)) + (times > 1 << 28) : 0;
    size_t count = a.count * copies + b.count;
    char *bytes = bt_jinja_allocate(c, BT_MIN(count, UINT32_MAX) * unit), *at = bytes;
    bt_jinja_spend(c, copies);
    for (size_t i = 0; i < copies; i++)
        at = mempcpy(at, a.object, a.count * unit);
    if (b.count)
        memcpy(at, b.object, b.count * unit);
    return (bt_var){a.kind, a.flags, (uint32_t)count, .object = bytes};
}

/* printf-style formatting, with plain %s, %d and %r. */
static bt_var interpolate(jinja_context *c, bt_var format, bt_var values)
{
    bt_var one = values;
    if (values.kind != BT_VAR_LIST || !(values.flags & JINJA_IS_TUPLE))
        values = bt_var_list(&one, 1);
    jinja_buffer out = {0};
    size_t used = 0;
    for (size_t at = 0; at < format.count; at++) {
        char kind = format.text[at] != '%' ? '%' : ++at < format.count ? format.text[at] : '\0';
        bt_var text = bt_var_string(format.text + at, 1);
        if (kind != '%' &&
            (used == values.count || !(kind == 's' || kind == 'r' ||
                                       (kind == 'd' && values.items[used].kind == BT_VAR_INT))))
            bt_jinja_fail(c, "the format '%.*s' with these values is not supported",
                          JINJA_SHOWN(format));
        if (kind != '%')
            text = (kind == 'r' ? bt_jinja_repr : bt_jinja_str)(c, values.items[used++]);
        bt_jinja_write(c, &out, text.text, text.count);
    }
    if (used < values.count)
        bt_jinja_fail(c, "the format '%.*s' has too many values", JINJA_SHOWN(format));
    return jinja_string_of(out);
}

/* Python's // and % round towards minus infinity. */
static bool compute_integers(bt_var symbol, int64_t a, int64_t b, int64_t *out)
{
    if (bt_var_is(symbol, "**")) {
        *out = 1;
        for (b = b > 64 ? 64 + b % 2 : b; b > 0; b--)
            if (__builtin_mul_overflow(*out, a, out))
                return false;
        return true;
    }
    switch (*symbol.text) {
    case '+':
        return !__builtin_add_overflow(a, b, out);
    case '-':
        return !__builtin_sub_overflow(a, b, out);
    case '*':
        return !__builtin_mul_overflow(a, b, out);
    default:
        if (!b || (a == INT64_MIN && b == -1))
            return false;
        bool rounds_up = a % b && (a < 0) != (b < 0);
        *out = *symbol.text == '/' ? a / b - rounds_up : a % b + (rounds_up ? b : 0);
        return true;
    }
}

static double compute_reals(bt_var symbol, double a, double b)
{
    if (bt_var_is(symbol, "**"))
        return pow(a, b);
    if (bt_var_is(symbol, "//") || bt_var_is(symbol, "%")) {
        double rest = fmod(a, b);
        rest = rest == 0 ? copysign(0, b) : (rest < 0) != (b < 0) ? rest + b : rest;
        return *symbol.text == '%' ? rest : round((a - rest) / b);
    }
    char sign = *symbol.text;
    return sign == '+' ? a + b : sign == '-' ? a - b : sign == '*' ? a * b : a / b;
}

static bt_var compute(jinja_context *c, bt_var symbol, bt_var a, bt_var b)
{
    if (strchr("/%", *symbol.text) && jinja_real(b) == 0)
        bt_jinja_fail(c, "division by zero");
    if (!jinja_is_integer(a) || !jinja_is_integer(b) || bt_var_is(symbol, "/") ||
        (bt_var_is(symbol, "**") && b.integer < 0))
        return jinja_float(compute_reals(symbol, jinja_real(a), jinja_real(b)));
    int64_t result;
    if (!compute_integers(symbol, a.integer, b.integer, &result))
        bt_jinja_fail(c, "integers above 64 bits are not supported");
    return bt_var_int(result);
}

static bool is_sequence(bt_var value)
{
    return value.kind == BT_VAR_STRING ||
           (value.kind == BT_VAR_LIST && !(value.flags & ~JINJA_IS_TUPLE));
}

bt_var bt_jinja_binary(jinja_context *c, bt_var symbol, bt_var a, bt_var b)
{
    if (bt_var_is(symbol, "~"))
        return jinja_flagged(concatenate(c, bt_jinja_str(c, a), 1, bt_jinja_str(c, b)), 0);
    if (jinja_is_number(a) && jinja_is_number(b))
        return compute(c, symbol, a, b);
    if (bt_var_is(symbol, "+") && a.kind == b.kind && is_sequence(a) && a.flags == b.flags)
        return concatenate(c, a, 1, b);
    if (bt_var_is(symbol, "+") && a.kind == BT_VAR_STRING && b.kind == BT_VAR_STRING)
        return concatenate(c, bt_jinja_escape(c, a), 1, bt_jinja_escape(c, b));
    if (bt_var_is(symbol, "*") && is_sequence(a) && jinja_is_integer(b))
        return concatenate(c, a, b.integer, (bt_var){0});
    if (bt_var_is(symbol, "*") && is_sequence(b) && jinja_is_integer(a))
        return concatenate(c, b, a.integer, (bt_var){0});
    if (bt_var_is(symbol, "%") && a.kind == BT_VAR_STRING && !a.flags)
        return interpolate(c, a, b);
    if (a.kind == BT_VAR_UNDEFINED || b.kind == BT_VAR_UNDEFINED)
        bt_jinja_reject(c, "an operator", a.kind == BT_VAR_UNDEFINED ? a : b);
    bt_jinja_fail(c, "%.*s does not take %s and %s", JINJA_SHOWN(symbol), bt_jinja_type_name(a),
                  bt_jinja_type_name(b));
}
