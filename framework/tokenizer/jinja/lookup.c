/* Attributes, subscripts and slices. As in Jinja, x.name prefers a Python attribute to an item, and
 * x['name'] the other way round, so the names of all methods matter, implemented or not. */
#include "base/array.h"
#include "tokenizer/jinja/values.h"

static const char string_methods[] =
    " capitalize casefold center count encode endswith expandtabs find format format_map index "
    "isalnum isalpha isascii isdecimal isdigit isidentifier islower isnumeric isprintable isspace "
    "istitle isupper join ljust lower lstrip maketrans partition removeprefix removesuffix replace "
    "rfind rindex rjust rpartition rsplit rstrip split splitlines startswith strip swapcase title "
    "translate upper zfill ";

static bool is_among(const char *words, bt_var name)
{
    for (const char *at = words; at[1]; at = strchr(at + 1, ' '))
        if (strcspn(at + 1, " ") == name.count && memcmp(at + 1, name.text, name.count) == 0)
            return true;
    return false;
}

static bt_var undefined(bt_var name)
{
    return name.kind == BT_VAR_STRING
               ? (bt_var){BT_VAR_UNDEFINED, .count = name.count, .text = name.text}
               : (bt_var){0};
}

static bt_var loop_attribute(const jinja_loop *loop, bt_var name)
{
    int64_t index = (int64_t)loop->index, length = loop->items.count;
    const struct {
        const char *name;
        bt_var value;
    } attributes[] = {
        {"index0", bt_var_int(index)},
        {"first", bt_var_bool(index == 0)},
        {"last", bt_var_bool(index == length - 1)},
        {"index", bt_var_int(index + 1)},
        {"length", bt_var_int(length)},
        {"revindex", bt_var_int(length - index)},
        {"revindex0", bt_var_int(length - index - 1)},
        {"previtem", index > 0 ? loop->items.items[index - 1] : undefined(name)},
        {"nextitem", index + 1 < length ? loop->items.items[index + 1] : undefined(name)},
        {"depth", bt_var_int(1)},
        {"depth0", bt_var_int(0)},
    };
    for (size_t i = 0; i < BT_COUNT(attributes); i++)
        if (bt_var_is(name, attributes[i].name))
            return attributes[i].value;
    return undefined(name);
}

static bt_var python_attribute(jinja_context *c, bt_var owner, bt_var name)
{
    const char *methods = owner.kind == BT_VAR_STRING ? string_methods
                          : owner.kind == BT_VAR_DICT ? " get items keys values copy fromkeys "
                          : owner.kind == BT_VAR_LIST ? " count index copy "
                          : owner.kind == JINJA_LOOP  ? " cycle changed "
                                                      : " ";
    if (is_among(methods, name)) {
        bt_var *bound = bt_jinja_allocate(c, 2 * sizeof *bound);
        bound[0] = owner;
        bound[1] = name;
        return (bt_var){JINJA_METHOD, .items = bound};
    }
    if (owner.kind == JINJA_LOOP)
        return loop_attribute(owner.object, name);
    const jinja_items *entries = owner.kind == JINJA_NAMESPACE ? owner.object : NULL;
    const bt_var *found =
        entries ? bt_jinja_find(c, entries->items, entries->count / 2, name) : NULL;
    return found ? *found : undefined(name);
}

bt_var bt_jinja_attribute(jinja_context *c, bt_var owner, bt_var name)
{
    if (owner.kind == BT_VAR_UNDEFINED)
        bt_jinja_reject(c, "an attribute", owner);
    bt_var value = python_attribute(c, owner, name);
    /* The sandbox hides the methods that would change a dict, and with them items of those names.
     */
    if (value.kind != BT_VAR_UNDEFINED || owner.kind != BT_VAR_DICT ||
        is_among(" clear pop popitem setdefault update ", name))
        return value;
    const bt_var *found = bt_jinja_find(c, owner.items, owner.count, name);
    return found ? *found : value;
}

static bool is_indexed(bt_var value)
{
    return value.kind == BT_VAR_STRING ||
           (value.kind == BT_VAR_LIST && !(value.flags & JINJA_IS_GENERATOR));
}

/* The bytes of `count` characters from `first` on. */
static bt_var substring(bt_var string, int64_t first, int64_t count)
{
    size_t start = string.count, at = 0;
    for (int64_t index = 0; at < string.count; at++) {
        if ((string.text[at] & 0xc0) == 0x80)
            continue;
        start = index == first ? at : start;
        if (index++ == first + count)
            break;
    }
    return jinja_flagged(bt_var_string(string.text + start, at - start), string.flags);
}

bt_var bt_jinja_subscript(jinja_context *c, bt_var owner, bt_var key)
{
    if (owner.kind == BT_VAR_UNDEFINED)
        bt_jinja_reject(c, "a subscript", owner);
    const bt_var *found =
        owner.kind == BT_VAR_DICT ? bt_jinja_find(c, owner.items, owner.count, key) : NULL;
    if (found)
        return *found;
    if (is_indexed(owner) && jinja_is_integer(key)) {
        int64_t length = (int64_t)bt_jinja_length(c, owner),
                index = key.integer + (key.integer < 0 ? length : 0);
        if (index >= 0 && index < length)
            return owner.kind == BT_VAR_LIST ? owner.items[index] : substring(owner, index, 1);
    }
    return key.kind == BT_VAR_STRING ? python_attribute(c, owner, key) : (bt_var){0};
}

static int64_t clamp_bound(jinja_context *c, bt_var bound, int64_t length, int64_t step,
                           bool is_start)
{
    int64_t least = step < 0 ? -1 : 0, most = length + least;
    if (bound.kind == BT_VAR_NONE)
        return is_start == (step > 0) ? least : most;
    int64_t index = bt_jinja_integer(c, "a slice", bound);
    index += index < 0 ? length : 0;
    return BT_MAX(least, BT_MIN(index, most));
}

bt_var bt_jinja_slice(jinja_context *c, bt_var owner, bt_var start, bt_var stop, bt_var step)
{
    if (!is_indexed(owner))
        bt_jinja_reject(c, "slicing", owner);
    int64_t length = (int64_t)bt_jinja_length(c, owner);
    int64_t stride = step.kind == BT_VAR_NONE ? 1 : bt_jinja_integer(c, "a slice", step);
    if (!stride)
        bt_jinja_fail(c, "a slice's step is 0");
    stride = BT_MAX(-length - 1, BT_MIN(stride, length + 1));
    int64_t first = clamp_bound(c, start, length, stride, true),
            end = clamp_bound(c, stop, length, stride, false);
    if (stride == 1 && owner.kind == BT_VAR_STRING)
        return substring(owner, first, BT_MAX(end - first, 0));
    if (stride == 1)
        return jinja_flagged(
            bt_var_list(end > first ? owner.items + first : NULL, (size_t)BT_MAX(end - first, 0)),
            owner.flags);
    bt_var all = bt_jinja_iterate(c, owner);
    jinja_items items = {0};
    jinja_buffer text = {0};
    for (int64_t i = first; stride > 0 ? i < end : i > end; i += stride) {
        if (owner.kind == BT_VAR_STRING)
            bt_jinja_write(c, &text, all.items[i].text, all.items[i].count);
        else
            bt_jinja_push(c, &items, all.items[i]);
    }
    return jinja_flagged(owner.kind == BT_VAR_STRING ? jinja_string_of(text) : jinja_list_of(items),
                         owner.flags);
}
