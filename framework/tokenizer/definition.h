/* What the readers of the parts of a tokenizer.json share. */
#ifndef BT_TOKENIZER_DEFINITION_H
#define BT_TOKENIZER_DEFINITION_H

#include <jansson.h>

#include "tokenizer/vocabulary.h"

#define BT_METASPACE "\u2581" /* SentencePiece's stand-in for a space */

/* The "type" of a part, or "none". */
static inline const char *bt_json_type(const json_t *part)
{
    const char *type = json_string_value(json_object_get(part, "type"));
    return type ? type : "none";
}

/* The id in `value`, or BT_NO_TOKEN if a file of `token_count` tokens cannot plausibly hold it. */
static inline int32_t bt_json_token_id(const json_t *value, size_t token_count)
{
    const size_t unused_ids_max = 1 << 18;
    json_int_t id = json_is_integer(value) ? json_integer_value(value) : BT_NO_TOKEN;
    return id >= 0 && (size_t)id < token_count + unused_ids_max ? (int32_t)id : BT_NO_TOKEN;
}

#endif
