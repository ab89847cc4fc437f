/* The filters that take a sequence. */
#include "tokenizer/jinja/builtins.h"

enum { REJECTS = 1, BY_ATTRIBUTE = 2 };

static bt_var items_of(const jinja_call *call)
{
    bt_var items = bt_jinja_iterate(call->c, call->self);
    bt_jinja_spend(call->c, items.count);
    return items;
}

/* map and select pass over any false value, none among them. */
static bt_var items_if_true(const jinja_call *call)
{
    return bt_jinja_truth(call->self) ? items_of(call) : bt_var_list(NULL, 0);
}

static bt_var generator_of(jinja_items items)
{
    return jinja_flagged(jinja_list_of(items), JINJA_IS_GENERATOR);
}

/* Follows a path such as "function.name" or "0". With none, the item itself. */
static bt_var follow(jinja_context *c, bt_var item, bt_var path)
{
    if (path.kind != BT_VAR_STRING)
        return bt_var_is_given(path) ? bt_jinja_subscript(c, item, path) : item;
    for (size_t start = 0, end; start <= path.count; start = end + 1) {
        int64_t index = 0;
        for (end = start; end < path.count && path.text[end] != '.'; end++)
            index =
                index >= 0 && index < INT32_MAX && path.text[end] >= '0' && path.text[end] <= '9'
                    ? 10 * index + path.text[end] - '0'
                    : -1;
        bt_jinja_spend(c, 1 + (end - start) / 16);
        item = bt_jinja_subscript(c, item,
                                  index >= 0 && end > start
                                      ? bt_var_int(index)
                                      : bt_var_string(path.text + start, end - start));
    }
    return item;
}

/* What sort, unique, min and max compare: strings in lower case, unless told otherwise. */
static bt_var key_of(jinja_context *c, bt_var item, bt_var attribute, bt_var case_sensitive)
{
    bt_var key = follow(c, item, attribute);
    if (key.kind != BT_VAR_STRING || bt_jinja_truth(case_sensitive))
        return key;
    return bt_jinja_call_string_method(c, key, BT_VAR_LITERAL("lower"), &(jinja_arguments){0});
}

/* The name of a filter or a test at `index`, and in *rest the arguments after it. */
static bt_var name_at(const jinja_call *call, size_t index, jinja_arguments *rest)
{
    *rest = *call->arguments;
    if (index >= rest->positional.count)
        bt_jinja_fail(call->c, "%.*s lacks an argument", JINJA_SHOWN(call->name));
    rest->positional.items += index + 1;
    rest->positional.count -= index + 1;
    return bt_jinja_require_string(call->c, "a filter's or a test's name",
                                   call->arguments->positional.items[index]);
}

static bt_var map(const jinja_call *call)
{
    bt_var items = items_if_true(call), options[2] = {{0}}, filter = {0};
    jinja_arguments rest;
    if (call->arguments->positional.count)
        filter = name_at(call, 0, &rest);
    else
        bt_jinja_bind(call->c, call->name, call->arguments, "attribute default", options);
    jinja_items out = {0};
    for (size_t i = 0; i < items.count; i++) {
        bt_var item = filter.kind ? bt_jinja_apply_filter(call->c, filter, items.items[i], &rest)
                                  : follow(call->c, items.items[i], options[0]);
        bt_jinja_push(call->c, &out,
                      item.kind == BT_VAR_UNDEFINED && bt_var_is_given(options[1]) ? options[1]
                                                                                   : item);
    }
    return generator_of(out);
}

static bt_var choose(const jinja_call *call)
{
    bt_var items = items_if_true(call), test = {0};
    jinja_arguments rest;
    size_t test_index = (call->variant & BY_ATTRIBUTE) != 0;
    bt_var path = test_index ? name_at(call, 0, &rest) : JINJA_NONE;
    if (call->arguments->positional.count > test_index)
        test = name_at(call, test_index, &rest);
    jinja_items out = {0};
    for (size_t i = 0; i < items.count; i++) {
        bt_var value = follow(call->c, items.items[i], path);
        if ((test.kind ? bt_jinja_apply_test(call->c, test, value, &rest)
                       : bt_jinja_truth(value)) != (call->variant & REJECTS))
            bt_jinja_push(call->c, &out, items.items[i]);
    }
    return generator_of(out);
}

static bt_var join(const jinja_call *call)
{
    bt_var items = items_of(call), separator = bt_jinja_str(call->c, call->given[0]);
    jinja_buffer out = {0};
    for (size_t i = 0; i < items.count; i++) {
        bt_var text = bt_jinja_str(call->c, follow(call->c, items.items[i], call->given[1]));
        bt_jinja_write(call->c, &out, separator.text, i ? separator.count : 0);
        bt_jinja_write(call->c, &out, text.text, text.count);
    }
    return jinja_string_of(out);
}

static bt_var first_or_last(const jinja_call *call)
{
    return bt_jinja_subscript(call->c, bt_jinja_iterate(call->c, call->self),
                              bt_var_int(call->variant));
}

static bt_var reverse(const jinja_call *call)
{
    bool is_string = call->self.kind == BT_VAR_STRING;
    bt_var reversed = bt_jinja_slice(call->c, is_string ? call->self : items_of(call), JINJA_NONE,
                                     JINJA_NONE, bt_var_int(-1));
    return is_string || call->self.flags & JINJA_IS_GENERATOR
               ? reversed
               : jinja_flagged(reversed, JINJA_IS_GENERATOR);
}

static bt_var sorted(jinja_context *c, bt_var items, bt_var attribute, bt_var case_sensitive,
                     bt_var descending)
{
    jinja_items out = {0}, keys = {0};
    if (attribute.kind == BT_VAR_STRING && memchr(attribute.text, ',', attribute.count))
        bt_jinja_fail(c, "sort by several attributes is not supported");
    for (size_t i = 0; i < items.count; i++) {
        bt_jinja_push(c, &out, items.items[i]);
        bt_jinja_push(c, &keys, key_of(c, items.items[i], attribute, case_sensitive));
    }
    bt_jinja_sort(c, out.items, keys.items, out.count, bt_jinja_truth(descending));
    return jinja_list_of(out);
}

static bt_var sort(const jinja_call *call)
{
    return sorted(call->c, items_of(call), call->given[2], call->given[1], call->given[0]);
}

static bt_var pairs_of(const jinja_call *call)
{
    if (call->self.kind != BT_VAR_DICT)
        bt_jinja_reject(call->c, "items or dictsort", call->self);
    return bt_jinja_dict_items(call->c, call->self);
}

static bt_var dict_items(const jinja_call *call)
{
    return jinja_flagged(call->self.kind == BT_VAR_UNDEFINED ? bt_var_list(NULL, 0)
                                                             : pairs_of(call),
                         JINJA_IS_GENERATOR);
}

static bt_var dictsort(const jinja_call *call)
{
    return sorted(call->c, pairs_of(call), bt_var_int(bt_var_is(call->given[1], "value")),
                  call->given[0], call->given[2]);
}

static bt_var unique(const jinja_call *call)
{
    bt_var items = items_of(call);
    jinja_items out = {0}, seen = {0};
    for (size_t i = 0; i < items.count; i++) {
        size_t before = seen.count;
        bt_jinja_put(call->c, &seen,
                     key_of(call->c, items.items[i], call->given[1], call->given[0]), JINJA_NONE);
        if (seen.count > before)
            bt_jinja_push(call->c, &out, items.items[i]);
    }
    return generator_of(out);
}

static bt_var extreme(const jinja_call *call)
{
    bt_var ordered =
        sorted(call->c, items_of(call), call->given[1], call->given[0], bt_var_bool(call->variant));
    return ordered.count ? ordered.items[0] : (bt_var){0};
}

static bt_var sum(const jinja_call *call)
{
    bt_var items = items_of(call),
           total = call->given[1].kind == BT_VAR_UNDEFINED ? bt_var_int(0) : call->given[1];
    for (size_t i = 0; i < items.count; i++)
        total = bt_jinja_binary(call->c, BT_VAR_LITERAL("+"), total,
                                follow(call->c, items.items[i], call->given[0]));
    return total;
}

const jinja_builtin bt_jinja_sequence_filters[] = {
    {"list", "", items_of, 0},
    {"items", "", dict_items, 0},
    {"join", "d attribute", join, 0},
    {"first", "", first_or_last, 0},
    {"last", "", first_or_last, -1},
    {"map", NULL, map, 0},
    {"select", NULL, choose, 0},
    {"reject", NULL, choose, REJECTS},
    {"selectattr", NULL, choose, BY_ATTRIBUTE},
    {"rejectattr", NULL, choose, BY_ATTRIBUTE | REJECTS},
    {"reverse", "", reverse, 0},
    {"sort", "reverse case_sensitive attribute", sort, 0},
    {"dictsort", "case_sensitive by reverse", dictsort, 0},
    {"unique", "case_sensitive attribute", unique, 0},
    {"min", "case_sensitive attribute", extreme, false},
    {"max", "case_sensitive attribute", extreme, true},
    {"sum", "attribute start", sum, 0},
    {0},
};
