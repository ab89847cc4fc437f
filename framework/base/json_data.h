/* Users' JSON data, read by json-c, which takes what Python writes: NaN, Infinity, and lone
 * surrogates (as U+FFFD). The project's own files go through jansson (base/json.h).
 *
 * The two libraries' headers cannot share a file, and both export json_object_get and
 * json_object_iter_next. Their symbols are versioned, so each library's own calls reach its own;
 * ours reach jansson's, which is linked first, and json_data.c calls neither. */
#ifndef BT_BASE_JSON_DATA_H
#define BT_BASE_JSON_DATA_H

#include "base/error.h"
#include "base/variant.h"

typedef struct json_tokener bt_json_parser;

bt_json_parser *bt_json_parser_create(void);         /* NULL when memory runs out */
void bt_json_parser_destroy(bt_json_parser *parser); /* accepts NULL */

/* Parses one whole value of valid UTF-8 into the arena. */
bt_status bt_json_parse(bt_json_parser *parser, const char *text, size_t length,
                        bt_bump_arena *arena, bt_var *out, bt_error *err);

/* Reads on in a value whose text comes in parts, to find its end. *used is of this part. */
bt_status bt_json_skip(bt_json_parser *parser, const char *text, size_t length, size_t *used,
                       bool *ended, bt_error *err);

/* bt_json_parse() with a parser of its own. */
bt_status bt_json_parse_once(const char *text, size_t length, bt_bump_arena *arena, bt_var *out,
                             bt_error *err);

#endif
