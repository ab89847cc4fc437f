/* The "pre_tokenizer" of a tokenizer.json: cuts text into the words within which bytes merge. */
#ifndef BT_TOKENIZER_PRE_TOKENIZER_H
#define BT_TOKENIZER_PRE_TOKENIZER_H

#include <jansson.h>
#include <stdbool.h>

#include "base/error.h"

typedef struct bt_splitter bt_splitter;
typedef bt_status bt_word_visitor(void *context, const char *word, size_t length, bt_error *err);

/* The caller destroys *out, even after a failure. */
bt_status bt_splitter_read(const json_t *definition, bt_splitter **out, bt_error *err);
void bt_splitter_destroy(bt_splitter *splitter); /* accepts NULL */

/* Visits the words of valid UTF-8 text, in order. */
bt_status bt_splitter_split(const bt_splitter *splitter, const char *text, size_t length,
                            bt_word_visitor *visit, void *context, bt_error *err);

#define BT_IDEOGRAPHIC_STOP "\u3002"

/* As bt_tokenizer_next_cut(). A cut touches a space, a line feed or the ideographic stop. */
size_t bt_splitter_next_cut(const bt_splitter *splitter, const char *text, size_t length,
                            size_t from);

/* The "type" of a part of a tokenizer.json, or "none". */
const char *bt_json_type(const json_t *part);

#endif
