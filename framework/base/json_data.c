#include "base/json_data.h"

#include <errno.h>
#include <json-c/json.h>
#include <limits.h>
#include <stdlib.h>
#include <utf8proc.h>

enum { DEPTH_MAX = 2048, NESTED_DEPTH_MAX = 256, PAIR_BYTES = 12 };

bt_json_parser *bt_json_parser_create(void)
{
    json_tokener *parser = json_tokener_new_ex(DEPTH_MAX);
    if (parser)
        json_tokener_set_flags(parser, JSON_TOKENER_STRICT | JSON_TOKENER_ALLOW_TRAILING_CHARS);
    return parser;
}

void bt_json_parser_destroy(bt_json_parser *parser)
{
    if (parser)
        json_tokener_free(parser);
}

static bool copy_string(const char *text, size_t length, bt_bump_arena *arena, bt_var *out)
{
    char *copy = bt_bump_allocate(arena, length);
    if (copy)
        *out = bt_var_string(memcpy(copy, text, length), length);
    return copy != NULL;
}

static bool convert(json_object *value, bt_bump_arena *arena, bt_var *out)
{
    bt_var *items;
    switch (json_object_get_type(value)) {
    case json_type_boolean:
        *out = bt_var_bool(json_object_get_boolean(value));
        return true;
    case json_type_int:
        *out = bt_var_int(json_object_get_int64(value));
        return true;
    case json_type_double:
        *out = (bt_var){BT_VAR_FLOAT, .real = json_object_get_double(value)};
        return true;
    case json_type_string:
        return copy_string(json_object_get_string(value), (size_t)json_object_get_string_len(value),
                           arena, out);
    case json_type_array:
        items = bt_var_allocate(arena, json_object_array_length(value));
        *out = bt_var_list(items, json_object_array_length(value));
        for (size_t i = 0; items && i < out->count; i++)
            if (!convert(json_object_array_get_idx(value, i), arena, &items[i]))
                return false;
        return items != NULL;
    case json_type_object:
        items = bt_var_allocate(arena, 2 * (size_t)json_object_object_length(value));
        *out = bt_var_dict(items, (size_t)json_object_object_length(value));
        for (struct lh_entry *entry = json_object_get_object(value)->head; items && entry;
             entry = entry->next, items += 2)
            if (!copy_string(lh_entry_k(entry), strlen(lh_entry_k(entry)), arena, &items[0]) ||
                !convert(lh_entry_v(entry), arena, &items[1]))
                return false;
        return items != NULL;
    default:
        *out = (bt_var){.kind = BT_VAR_NONE};
        return true;
    }
}

static bt_status refuse(bt_json_parser *parser, bt_error *err)
{
    enum json_tokener_error cause = json_tokener_get_error(parser);
    json_tokener_reset(parser);
    if (cause == json_tokener_error_depth)
        return BT_FAIL(err, BT_BAD_INPUT, "this JSON nests past the limit of depth");
    return BT_FAIL(err, BT_BAD_INPUT, "this is not valid JSON (%s)",
                   cause == json_tokener_success    ? "text follows the value"
                   : cause == json_tokener_continue ? "unexpected end of data"
                                                    : json_tokener_error_desc(cause));
}

/* Of the \u escape at `text`, or -1. */
static int32_t code_unit(const char *text)
{
    char digits[5] = {0};
    memcpy(digits, text + 2, 4);
    bool is_escape =
        text[0] == '\\' && text[1] == 'u' && strspn(digits, "0123456789abcdefABCDEF") == 4;
    return is_escape ? (int32_t)strtol(digits, NULL, 16) : -1;
}

/* json-c 0.16 joins a surrogate pair, and then takes a character whose low 16 bits are D800 to DFFF
 * for a lone surrogate. Returns the next such pair and its character, or NULL. */
static const char *next_misread_pair(const char *at, const char *end, int32_t *character)
{
    for (; end - at >= PAIR_BYTES && (at = memchr(at, '\\', (size_t)(end - at - PAIR_BYTES + 1)));
         at += 2) {
        int32_t high = at[1] == 'u' && (at[2] | 0x20) == 'd' ? code_unit(at) : -1;
        int32_t low = (high & ~0x3c1) == 0xd836 ? code_unit(at + PAIR_BYTES / 2) : -1;
        if ((low & ~0x3ff) == 0xdc00) {
            *character = 0x10000 + ((high & 0x3ff) << 10 | (low & 0x3ff));
            return at;
        }
    }
    return NULL;
}

/* Where the text has such pairs, replaces it by a copy that has their characters in UTF-8. */
static bool unescape_misread_pairs(const char **text, size_t *length, bt_bump_arena *arena)
{
    const char *from = *text, *end = from + *length;
    int32_t character;
    const char *pair = next_misread_pair(from, end, &character);
    if (!pair)
        return true;
    char *copy = bt_bump_allocate(arena, *length), *to = copy;
    if (!copy)
        return false;
    for (; pair; from = pair + PAIR_BYTES, pair = next_misread_pair(from, end, &character)) {
        to = mempcpy(to, from, (size_t)(pair - from));
        to += utf8proc_encode_char(character, (uint8_t *)to);
    }
    *length = (size_t)((char *)mempcpy(to, from, (size_t)(end - from)) - copy);
    *text = copy;
    return true;
}

bt_status bt_json_parse(bt_json_parser *parser, const char *text, size_t length,
                        bt_bump_arena *arena, bt_var *out, bt_error *err)
{
    if (length > INT_MAX)
        return BT_FAIL(err, BT_BAD_INPUT, "this JSON passes the limit of 2 GiB");
    if (!unescape_misread_pairs(&text, &length, arena))
        return BT_OUT_OF_MEMORY(err);
    errno = 0; /* json-c 0.16 has no error for a failed allocation */
    json_object *value = json_tokener_parse_ex(parser, text, (int)length);
    bool is_all_used = json_tokener_get_parse_end(parser) == length;
    /* A bare number or literal ends only with the character after it. */
    if (json_tokener_get_error(parser) == json_tokener_continue)
        value = json_tokener_parse_ex(parser, " ", 1);
    bt_status status = BT_OK;
    if (errno == ENOMEM) {
        json_tokener_reset(parser);
        status = BT_OUT_OF_MEMORY(err);
    } else if (json_tokener_get_error(parser) != json_tokener_success || !is_all_used) {
        status = refuse(parser, err);
    } else if (!convert(value, arena, out)) {
        status = BT_OUT_OF_MEMORY(err);
    }
    json_object_put(value);
    return status;
}

bt_status bt_json_skip(bt_json_parser *parser, const char *text, size_t length, size_t *used,
                       bool *ended, bt_error *err)
{
    json_object_put(json_tokener_parse_ex(parser, text, (int)length));
    *used = json_tokener_get_parse_end(parser);
    *ended = json_tokener_get_error(parser) == json_tokener_success;
    return *ended || json_tokener_get_error(parser) == json_tokener_continue ? BT_OK
                                                                             : refuse(parser, err);
}

bt_status bt_json_parse_once(const char *text, size_t length, bt_bump_arena *arena, bt_var *out,
                             bt_error *err)
{
    json_tokener *parser = json_tokener_new_ex(NESTED_DEPTH_MAX);
    if (!parser)
        return BT_OUT_OF_MEMORY(err);
    json_tokener_set_flags(parser, JSON_TOKENER_STRICT);
    bt_status status = bt_json_parse(parser, text, length, arena, out, err);
    json_tokener_free(parser);
    return status;
}
