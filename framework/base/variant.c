#include "base/variant.h"

static size_t find(bt_var dict, bt_var key)
{
    size_t entry = 0;
    while (entry < dict.count && !bt_var_same_string(dict.items[2 * entry], key))
        entry++;
    return entry;
}

bt_var bt_var_get(bt_var dict, const char *key)
{
    size_t entry = dict.kind == BT_VAR_DICT ? find(dict, bt_var_text(key)) : dict.count;
    return entry < dict.count ? dict.items[2 * entry + 1] : (bt_var){0};
}

bool bt_var_equal(bt_var a, bt_var b)
{
    bool same = a.kind == b.kind && a.count == b.count;
    if (a.kind < BT_VAR_STRING)
        return same && a.integer == b.integer;
    if (a.kind == BT_VAR_STRING)
        return bt_var_same_string(a, b);
    for (size_t i = 0; same && i < (size_t)a.count * (a.kind == BT_VAR_DICT ? 2 : 1); i++)
        same = bt_var_equal(a.items[i], b.items[i]);
    return same;
}

bt_var *bt_var_allocate(bt_bump_arena *arena, size_t count)
{
    return bt_bump_allocate(arena, count * sizeof(bt_var));
}

bool bt_var_put(bt_bump_arena *arena, bt_var *dict, bt_var key, bt_var value)
{
    size_t entry = find(*dict, key), count = dict->count + (entry == dict->count);
    bt_var *items = bt_var_allocate(arena, 2 * count);
    if (!items)
        return false;
    if (dict->count)
        memcpy(items, dict->items, 2 * (size_t)dict->count * sizeof *items);
    items[2 * entry] = key;
    items[2 * entry + 1] = value;
    *dict = bt_var_dict(items, count);
    return true;
}
