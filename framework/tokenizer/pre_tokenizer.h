/* The "pre_tokenizer" of a tokenizer.json: cuts text into the words within which bytes merge. */
#ifndef BT_TOKENIZER_PRE_TOKENIZER_H
#define BT_TOKENIZER_PRE_TOKENIZER_H

#include <jansson.h>
#include <stdbool.h>

#include "base/error.h"

typedef struct bt_pre_tokenizer bt_pre_tokenizer;
typedef bt_status bt_word_visitor(void *context, const char *word, size_t length, bt_error *err);

/* The caller destroys *out, even after a failure. */
bt_status bt_pre_tokenizer_read(const json_t *definition, bt_pre_tokenizer **out, bt_error *err);
void bt_pre_tokenizer_destroy(bt_pre_tokenizer *pre_tokenizer); /* accepts NULL */

/* Does it end with ByteLevel, so that BPE starts from bytes and not from characters? */
bool bt_pre_tokenizer_is_byte_level(const bt_pre_tokenizer *pre_tokenizer);

/* Does it only act on spaces and metaspaces, as in SentencePiece-style tokenizers? Then *replaces
 * says whether it is a Metaspace, and otherwise it does nothing to text without spaces. */
bool bt_pre_tokenizer_is_of_spaces(const bt_pre_tokenizer *pre_tokenizer, bool *replaces);

/* Where a piece of text stands, which decides whether Metaspace prepends to it. */
typedef enum { BT_AT_START, BT_AFTER_TOKEN, BT_CONTINUING } bt_text_place;

/* Visits the words of valid UTF-8 text, in order. */
bt_status bt_pre_tokenizer_split(const bt_pre_tokenizer *pre_tokenizer, const char *text,
                                 size_t length, bt_text_place place, bt_word_visitor *visit,
                                 void *context, bt_error *err);

#define BT_IDEOGRAPHIC_STOP "\u3002"

/* As bt_tokenizer_next_cut(), for ByteLevel. A cut touches a space, a line feed or the ideographic
 * stop. */
size_t bt_pre_tokenizer_next_cut(const bt_pre_tokenizer *pre_tokenizer, const char *text,
                                 size_t length, size_t from);

#endif
