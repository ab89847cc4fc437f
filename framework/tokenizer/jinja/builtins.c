/* Dispatch by name; the methods of dicts, lists and loops; tests; and global functions. */
#include "tokenizer/jinja/builtins.h"

#include "base/text.h"

enum { RANGE_MAX = 100000 }; /* as in Jinja's sandbox */

bool bt_jinja_dispatch(const jinja_builtin *table, jinja_call call, bt_var *result)
{
    while (table->name && (*table->name != *call.name.text || !bt_var_is(call.name, table->name)))
        table++;
    if (!table->name)
        return false;
    if (table->parameters)
        bt_jinja_bind(call.c, call.name, call.arguments, table->parameters, call.given);
    call.variant = table->variant;
    bt_jinja_descend(call.c);
    *result = table->run(&call);
    call.c->depth--;
    return true;
}

static bt_var dict_get(const jinja_call *call)
{
    const bt_var *found =
        bt_jinja_find(call->c, call->self.items, call->self.count, call->given[0]);
    return found ? *found : call->arguments->positional.count > 1 ? call->given[1] : JINJA_NONE;
}

enum { KEYS, VALUES, ITEMS };

static bt_var dict_view(const jinja_call *call)
{
    bt_var view = bt_jinja_dict_items(call->c, call->self), *items = view.object;
    for (size_t i = 0; call->variant != ITEMS && i < view.count; i++)
        items[i] = items[i].items[call->variant];
    return jinja_flagged(view, JINJA_IS_VIEW);
}

static bt_var copy(const jinja_call *call)
{
    return call->self;
}

static bt_var list_search(const jinja_call *call)
{
    int64_t count = 0;
    for (size_t i = 0; i < call->self.count; i++)
        if (bt_jinja_equal(call->c, call->self.items[i], call->given[0]) && ++count &&
            call->variant)
            return bt_var_int((int64_t)i);
    if (call->variant)
        bt_jinja_fail(call->c, "the item is not in the list");
    return bt_var_int(count);
}

static bt_var loop_cycle(const jinja_call *call)
{
    const jinja_items *choices = &call->arguments->positional;
    if (!choices->count)
        bt_jinja_fail(call->c, "cycle needs items");
    return choices->items[((const jinja_loop *)call->self.object)->index % choices->count];
}

bt_var bt_jinja_call_method(jinja_context *c, bt_var owner, bt_var name,
                            const jinja_arguments *arguments)
{
    static const jinja_builtin of_dicts[] = {{"get", "key default", dict_get, 0},
                                             {"items", "", dict_view, ITEMS},
                                             {"keys", "", dict_view, KEYS},
                                             {"values", "", dict_view, VALUES},
                                             {"copy", "", copy, 0},
                                             {0}};
    static const jinja_builtin of_lists[] = {{"count", "value", list_search, false},
                                             {"index", "value", list_search, true},
                                             {"copy", "", copy, 0},
                                             {0}};
    static const jinja_builtin of_loops[] = {{"cycle", NULL, loop_cycle, 0}, {0}};
    if (owner.kind == BT_VAR_STRING)
        return bt_jinja_call_string_method(c, owner, name, arguments);
    bt_var result;
    const jinja_builtin *table = owner.kind == BT_VAR_DICT   ? of_dicts
                                 : owner.kind == BT_VAR_LIST ? of_lists
                                                             : of_loops;
    if (!bt_jinja_dispatch(table, (jinja_call){c, name, owner, .arguments = arguments}, &result))
        bt_jinja_fail(c, "the method %.*s is not supported", JINJA_SHOWN(name));
    return result;
}

#define KIND(kind) (1 << (kind))

static bt_var is_of_kinds(const jinja_call *call)
{
    return bt_var_bool(KIND(call->self.kind) & call->variant);
}

static bt_var is_sequence(const jinja_call *call)
{
    bt_var value = call->self;
    return bt_var_bool(KIND(value.kind) & call->variant &&
                       !(value.flags & (JINJA_IS_GENERATOR | JINJA_IS_VIEW)));
}

static bt_var is_bool(const jinja_call *call)
{
    return bt_var_bool(call->self.kind == BT_VAR_BOOL && call->self.integer == call->variant);
}

static bt_var is_same(const jinja_call *call)
{
    bt_var a = call->self, b = call->given[0];
    if (a.kind == b.kind && a.kind != BT_VAR_NONE && a.kind != BT_VAR_BOOL && a.kind != BT_VAR_DICT)
        bt_jinja_reject(call->c, "sameas", a);
    return bt_var_bool(a.kind == b.kind && a.count == b.count && a.integer == b.integer);
}

static bt_var has_remainder(const jinja_call *call)
{
    bt_var divisor = call->variant < 0 ? call->given[0] : bt_var_int(2);
    bt_var rest = bt_jinja_binary(call->c, BT_VAR_LITERAL("%"), call->self, divisor);
    return bt_var_bool(bt_jinja_equal(call->c, rest, bt_var_int(call->variant == 1)));
}

static bt_var compares(const jinja_call *call)
{
    static const char *const symbols[] = {"==", "!=", "<", "<=", ">", ">=", "in"};
    return bt_var_bool(
        bt_jinja_compare(call->c, bt_var_text(symbols[call->variant]), call->self, call->given[0]));
}

enum {
    SIZED = KIND(BT_VAR_UNDEFINED) | KIND(BT_VAR_STRING) | KIND(BT_VAR_LIST) | KIND(BT_VAR_DICT)
};

static const jinja_builtin tests[] = {
    {"defined", "", is_of_kinds, ~KIND(BT_VAR_UNDEFINED)},
    {"string", "", is_of_kinds, KIND(BT_VAR_STRING)},
    {"none", "", is_of_kinds, KIND(BT_VAR_NONE)},
    {"mapping", "", is_of_kinds, KIND(BT_VAR_DICT)},
    {"undefined", "", is_of_kinds, KIND(BT_VAR_UNDEFINED)},
    {"boolean", "", is_of_kinds, KIND(BT_VAR_BOOL)},
    {"integer", "", is_of_kinds, KIND(BT_VAR_INT)},
    {"float", "", is_of_kinds, KIND(BT_VAR_FLOAT)},
    {"number", "", is_of_kinds, KIND(BT_VAR_BOOL) | KIND(BT_VAR_INT) | KIND(BT_VAR_FLOAT)},
    {"iterable", "", is_of_kinds, SIZED | KIND(JINJA_LOOP)},
    {"callable", "", is_of_kinds,
     KIND(BT_VAR_UNDEFINED) | KIND(JINJA_LOOP) | KIND(JINJA_CLOSURE) | KIND(JINJA_METHOD) |
         KIND(JINJA_FUNCTION)},
    {"sequence", "", is_sequence, SIZED},
    {"true", "", is_bool, true},
    {"false", "", is_bool, false},
    {"sameas", "other", is_same, 0},
    {"even", "", has_remainder, 0},
    {"odd", "", has_remainder, 1},
    {"divisibleby", "num", has_remainder, -1},
    {"equalto", "b", compares, 0},
    {"eq", "b", compares, 0},
    {"==", "b", compares, 0},
    {"ne", "b", compares, 1},
    {"!=", "b", compares, 1},
    {"lessthan", "b", compares, 2},
    {"lt", "b", compares, 2},
    {"<", "b", compares, 2},
    {"le", "b", compares, 3},
    {"<=", "b", compares, 3},
    {"greaterthan", "b", compares, 4},
    {"gt", "b", compares, 4},
    {">", "b", compares, 4},
    {"ge", "b", compares, 5},
    {">=", "b", compares, 5},
    {"in", "seq", compares, 6},
    {0},
};

bool bt_jinja_apply_test(jinja_context *c, bt_var name, bt_var value,
                         const jinja_arguments *arguments)
{
    bt_var result;
    if (!bt_jinja_dispatch(tests, (jinja_call){c, name, value, .arguments = arguments}, &result))
        bt_jinja_fail(c, "the test %.*s is not supported", JINJA_SHOWN(name));
    return result.integer;
}

static bt_var range(const jinja_call *call)
{
    size_t given = call->arguments->positional.count;
    int64_t at = given > 1 ? bt_jinja_integer(call->c, "range", call->given[0]) : 0;
    int64_t stop = bt_jinja_integer(call->c, "range", call->given[given > 1]);
    int64_t step = given > 2 ? bt_jinja_integer(call->c, "range", call->given[2]) : 1;
    jinja_items items = {0};
    for (bool overflows = false; !overflows && (step < 0 ? at > stop : at < stop);
         overflows = __builtin_add_overflow(at, step, &at)) {
        if (items.count == RANGE_MAX)
            bt_jinja_fail(call->c, "range passes the limit of %d items", RANGE_MAX);
        bt_jinja_push(call->c, &items, bt_var_int(at));
    }
    return jinja_flagged(jinja_list_of(items), JINJA_IS_VIEW);
}

/* dict(), or with the variant namespace(). */
static bt_var make_dict(const jinja_call *call)
{
    jinja_context *c = call->c;
    const jinja_arguments *arguments = call->arguments;
    jinja_items *entries = bt_jinja_allocate(c, sizeof *entries);
    *entries = (jinja_items){0};
    bt_var first =
        arguments->positional.count ? arguments->positional.items[0] : bt_var_list(NULL, 0);
    bt_var pairs =
        first.kind == BT_VAR_DICT ? bt_jinja_dict_items(c, first) : bt_jinja_iterate(c, first);
    for (size_t i = 0; i < pairs.count; i++) {
        if (pairs.items[i].kind != BT_VAR_LIST || pairs.items[i].count != 2)
            bt_jinja_fail(c, "%.*s takes a dict or pairs", JINJA_SHOWN(call->name));
        bt_jinja_put(c, entries, pairs.items[i].items[0], pairs.items[i].items[1]);
    }
    for (size_t i = 0; i < arguments->keywords.count; i += 2)
        bt_jinja_put(c, entries, arguments->keywords.items[i], arguments->keywords.items[i + 1]);
    return call->variant ? (bt_var){JINJA_NAMESPACE, .object = entries}
                         : bt_var_dict(entries->items, entries->count / 2);
}

static bt_var raise_exception(const jinja_call *call)
{
    bt_var message = bt_jinja_str(call->c, call->given[0]);
    bt_jinja_fail(call->c, "it raises \"%.*s\"", (int)BT_MIN(message.count, 400), message.text);
}

static bt_var strftime_now(const jinja_call *call)
{
    enum { TEXT_BYTES = 512 };
    bt_var given = bt_jinja_require_string(call->c, "strftime_now", call->given[0]);
    jinja_buffer format = {0};
    bt_jinja_write(call->c, &format, given.text, given.count);
    bt_jinja_write(call->c, &format, "", 1);
    char *text = bt_jinja_allocate(call->c, TEXT_BYTES);
    size_t length = strftime(text, TEXT_BYTES, format.bytes, call->self.object);
    if ((given.count && !length) || strstr(format.bytes, "%f") ||
        bt_utf8_valid_length(text, length) < length)
        bt_jinja_fail(call->c, "the time format '%.*s' is not supported", JINJA_SHOWN(given));
    return bt_var_string(text, length);
}

static const jinja_builtin functions[] = {
    {"range", "start stop step", range, 0},      {"dict", NULL, make_dict, false},
    {"namespace", NULL, make_dict, true},        {"raise_exception", "message", raise_exception, 0},
    {"strftime_now", "format", strftime_now, 0}, {0},
};

bt_var bt_jinja_global(bt_var name)
{
    bool exists =
        bt_var_is(name, "lipsum") || bt_var_is(name, "cycler") || bt_var_is(name, "joiner");
    for (const jinja_builtin *function = functions; function->name; function++)
        exists |= bt_var_is(name, function->name);
    name.kind = exists ? JINJA_FUNCTION : BT_VAR_UNDEFINED;
    return name;
}

bt_var bt_jinja_call_function(jinja_context *c, bt_var name, const jinja_arguments *arguments,
                              const struct tm *now)
{
    bt_var result, time = {.object = (void *)now};
    name.kind = BT_VAR_STRING;
    if (!bt_jinja_dispatch(functions, (jinja_call){c, name, time, .arguments = arguments}, &result))
        bt_jinja_fail(c, "the function %.*s is not supported", JINJA_SHOWN(name));
    return result;
}
