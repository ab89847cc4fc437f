#include "base/json_settings.h"

#include "base/json.h"
#include "base/json_data.h"

static bool copy_string(const char *text, bt_bump_arena *arena, bt_var *out)
{
    size_t length = strlen(text);
    char *copy = bt_bump_allocate(arena, length + 1);
    if (copy)
        *out = bt_var_string(memcpy(copy, text, length + 1), length);
    return copy != NULL;
}

static bool to_variant(json_t *value, bt_bump_arena *arena, bt_var *out)
{
    if (json_is_string(value))
        return copy_string(json_string_value(value), arena, out);
    if (json_is_array(value)) {
        bt_var *items = bt_var_allocate(arena, json_array_size(value));
        *out = bt_var_list(items, json_array_size(value));
        for (size_t i = 0; items && i < out->count; i++)
            if (!to_variant(json_array_get(value, i), arena, &items[i]))
                return false;
        return items != NULL;
    }
    if (json_is_object(value)) {
        bt_var *items = bt_var_allocate(arena, 2 * json_object_size(value));
        *out = bt_var_dict(items, json_object_size(value));
        for (void *at = json_object_iter(value); items && at;
             at = json_object_iter_next(value, at), items += 2)
            if (!copy_string(json_object_iter_key(at), arena, &items[0]) ||
                !to_variant(json_object_iter_value(at), arena, &items[1]))
                return false;
        return items != NULL;
    }
    *out = json_is_integer(value)   ? bt_var_int(json_integer_value(value))
           : json_is_real(value)    ? (bt_var){BT_VAR_FLOAT, .real = json_real_value(value)}
           : json_is_boolean(value) ? bt_var_bool(json_is_true(value))
                                    : (bt_var){.kind = BT_VAR_NONE};
    return true;
}

/* Every run reads such files as it starts, and json-c 0.16 can crash when an allocation fails. So
 * json-c gets only what jansson refuses. */
bt_status bt_json_parse_settings(const char *text, size_t length, bt_bump_arena *arena, bt_var *out,
                                 bt_error *err)
{
    json_t *value = bt_json_load(text, length, &(json_error_t){0});
    if (!value)
        return bt_json_parse_once(text, length, arena, out, err);
    bool is_copied = to_variant(value, arena, out);
    json_decref(value);
    return is_copied ? BT_OK : BT_OUT_OF_MEMORY(err);
}
