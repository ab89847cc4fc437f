#include "tokenizer/jinja/values.h"

#include "base/text.h"

const char *bt_jinja_type_name(bt_var value)
{
    static const char *const names[] = {
        "undefined", "none",        "a bool", "an integer", "a float",  "a string",  "a list",
        "a dict",    "a namespace", "a loop", "a macro",    "a method", "a function"};
    if (value.kind == BT_VAR_LIST && value.flags)
        return value.flags & JINJA_IS_TUPLE  ? "a tuple"
               : value.flags & JINJA_IS_VIEW ? "a view"
                                             : "a generator";
    return names[value.kind];
}

void bt_jinja_reject(jinja_context *c, const char *what, bt_var value)
{
    if (value.kind == BT_VAR_UNDEFINED && value.count)
        bt_jinja_fail(c, "'%.*s' is undefined", JINJA_SHOWN(value));
    bt_jinja_fail(c, "%s does not take %s", what, bt_jinja_type_name(value));
}

int64_t bt_jinja_integer(jinja_context *c, const char *what, bt_var value)
{
    if (!jinja_is_integer(value))
        bt_jinja_reject(c, what, value);
    return value.integer;
}

bt_var bt_jinja_require_string(jinja_context *c, const char *what, bt_var value)
{
    if (value.kind != BT_VAR_STRING)
        bt_jinja_reject(c, what, value);
    bt_jinja_spend(c, value.count / 16);
    return value;
}

void bt_jinja_bind(jinja_context *c, bt_var callee, const jinja_arguments *arguments,
                   const char *names, bt_var *out)
{
    size_t used = 0;
    for (size_t i = 0; *names; i++) {
        size_t length = strcspn(names, " ");
        const bt_var *given =
            i < arguments->positional.count
                ? &arguments->positional.items[i]
                : bt_jinja_find(c, arguments->keywords.items, arguments->keywords.count / 2,
                                bt_var_string(names, length));
        if (given)
            out[i] = *given;
        used += given != NULL;
        names += length + (names[length] == ' ');
    }
    if (used < arguments->positional.count + arguments->keywords.count / 2)
        bt_jinja_fail(c, "%.*s with these arguments is not supported", JINJA_SHOWN(callee));
}

bool bt_jinja_truth(bt_var value)
{
    if (value.kind <= BT_VAR_NONE || jinja_is_number(value))
        return value.kind > BT_VAR_NONE && jinja_real(value) != 0;
    return value.kind >= BT_VAR_KINDS || value.count || value.flags & JINJA_IS_GENERATOR;
}

const bt_var *bt_jinja_find(jinja_context *c, const bt_var *entries, size_t count, bt_var key)
{
    for (size_t i = 0; i < count; i++)
        if (bt_jinja_equal(c, entries[2 * i], key))
            return &entries[2 * i + 1];
    return NULL;
}

void bt_jinja_put(jinja_context *c, jinja_items *entries, bt_var key, bt_var value)
{
    const bt_var *found = bt_jinja_find(c, entries->items, entries->count / 2, key);
    if (found) {
        entries->items[found - entries->items] = value;
        return;
    }
    bt_jinja_push(c, entries, key);
    bt_jinja_push(c, entries, value);
}

bool bt_jinja_equal(jinja_context *c, bt_var a, bt_var b)
{
    bt_jinja_spend(c, 1 + (a.count == b.count ? a.count / 16 : 0));
    if (jinja_is_number(a) && jinja_is_number(b))
        return jinja_is_integer(a) && jinja_is_integer(b) ? a.integer == b.integer
                                                          : jinja_real(a) == jinja_real(b);
    if (a.kind != b.kind || a.kind <= BT_VAR_NONE)
        return a.kind == b.kind;
    if (a.kind == BT_VAR_STRING)
        return bt_var_same_string(a, b);
    if (a.kind >= BT_VAR_KINDS)
        return a.object == b.object;
    bool same = a.count == b.count && a.flags == b.flags;
    bt_jinja_descend(c);
    for (size_t i = 0; same && i < a.count; i++) {
        const bt_var *other = a.kind == BT_VAR_LIST
                                  ? &b.items[i]
                                  : bt_jinja_find(c, b.items, b.count, a.items[2 * i]);
        same = other && bt_jinja_equal(c, a.items[a.kind == BT_VAR_LIST ? i : 2 * i + 1], *other);
    }
    c->depth--;
    return same;
}

bool bt_jinja_less(jinja_context *c, bt_var a, bt_var b)
{
    size_t common = BT_MIN(a.count, b.count), i = 0;
    bt_jinja_spend(c, 1 + common / 16);
    if (jinja_is_number(a) && jinja_is_number(b))
        return jinja_is_integer(a) && jinja_is_integer(b) ? a.integer < b.integer
                                                          : jinja_real(a) < jinja_real(b);
    if (a.kind != b.kind || (a.kind != BT_VAR_STRING && a.kind != BT_VAR_LIST))
        bt_jinja_fail(c, "%s and %s have no order", bt_jinja_type_name(a), bt_jinja_type_name(b));
    if (a.kind == BT_VAR_STRING) {
        int order = memcmp(a.text, b.text, common);
        return order ? order < 0 : a.count < b.count;
    }
    while (i < common && bt_jinja_equal(c, a.items[i], b.items[i]))
        i++;
    bt_jinja_descend(c);
    bool less = i < common ? bt_jinja_less(c, a.items[i], b.items[i]) : a.count < b.count;
    c->depth--;
    return less;
}

static bool contains(jinja_context *c, bt_var whole, bt_var part)
{
    if (whole.kind == BT_VAR_STRING) {
        bt_jinja_spend(c, whole.count / 16);
        bt_jinja_require_string(c, "`in` a string", part);
        return memmem(whole.text, whole.count, part.text, part.count) != NULL;
    }
    if (whole.kind == BT_VAR_DICT)
        return bt_jinja_find(c, whole.items, whole.count, part) != NULL;
    bt_var items = bt_jinja_iterate(c, whole);
    for (size_t i = 0; i < items.count; i++)
        if (bt_jinja_equal(c, items.items[i], part))
            return true;
    return false;
}

bool bt_jinja_compare(jinja_context *c, bt_var symbol, bt_var a, bt_var b)
{
    char first = *symbol.text;
    if (first == '=' || first == '!')
        return bt_jinja_equal(c, a, b) == (first == '=');
    if (first == 'i' || first == 'n')
        return contains(c, b, a) == (first == 'i');
    return (first == '<' ? bt_jinja_less(c, a, b) : bt_jinja_less(c, b, a)) ||
           (symbol.count == 2 && bt_jinja_equal(c, a, b));
}

size_t bt_jinja_length(jinja_context *c, bt_var value)
{
    size_t characters = 0;
    if (value.kind == BT_VAR_DICT ||
        (value.kind == BT_VAR_LIST && !(value.flags & JINJA_IS_GENERATOR)))
        return value.count;
    if (value.kind == BT_VAR_UNDEFINED)
        return 0;
    bt_jinja_require_string(c, "length", value);
    for (size_t at = 0; at < value.count; at++)
        characters += (value.text[at] & 0xc0) != 0x80;
    return characters;
}

bt_var bt_jinja_iterate(jinja_context *c, bt_var value)
{
    if (value.kind == BT_VAR_LIST)
        return jinja_flagged(value, 0);
    size_t count =
        value.kind == BT_VAR_UNDEFINED || value.kind == BT_VAR_STRING || value.kind == BT_VAR_DICT
            ? bt_jinja_length(c, value)
            : SIZE_MAX;
    if (count == SIZE_MAX)
        bt_jinja_reject(c, "iteration", value);
    bt_var *items = bt_jinja_allocate(c, count * sizeof *items);
    for (size_t i = 0, at = 0; i < count; at += items[i++].count)
        items[i] =
            value.kind == BT_VAR_DICT
                ? value.items[2 * i]
                : bt_var_string(value.text + at,
                                bt_utf8_next(value.text + at, value.count - at, &(int32_t){0}));
    return bt_var_list(items, count);
}

bt_var bt_jinja_dict_items(jinja_context *c, bt_var dict)
{
    bt_var *pairs = bt_jinja_allocate(c, dict.count * sizeof *pairs);
    for (size_t i = 0; i < dict.count; i++)
        pairs[i] = jinja_flagged(bt_var_list(dict.items + 2 * i, 2), JINJA_IS_TUPLE);
    return bt_var_list(pairs, dict.count);
}

/* A merge sort of indices: qsort is not stable, and a failing comparison could not leave it. */
void bt_jinja_sort(jinja_context *c, bt_var *items, const bt_var *keys, size_t count, bool reverse)
{
    size_t *from = bt_jinja_allocate(c, count * sizeof *from),
           *to = bt_jinja_allocate(c, count * sizeof *to);
    bt_var *unsorted = bt_jinja_allocate(c, count * sizeof *unsorted);
    for (size_t i = 0; i < count; i++) {
        from[i] = i;
        unsorted[i] = items[i];
    }
    for (size_t run = 1; run < count; run *= 2) {
        for (size_t start = 0; start < count; start += 2 * run) {
            size_t middle = BT_MIN(start + run, count), end = BT_MIN(middle + run, count);
            for (size_t at = start, left = start, right = middle; at < end; at++) {
                bool takes_right =
                    left == middle ||
                    (right < end && bt_jinja_less(c, keys[from[reverse ? left : right]],
                                                  keys[from[reverse ? right : left]]));
                to[at] = from[takes_right ? right++ : left++];
            }
        }
        memcpy(from, to, count * sizeof *from);
    }
    for (size_t i = 0; i < count; i++)
        items[i] = unsorted[from[i]];
}
