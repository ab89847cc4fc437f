/* The tokenizers whose tokens are single bytes or single characters. A definition is JSON:
 * {"version": 1, "kind": "bytes"} or {"version": 1, "kind": "chars", "characters": "..."}. */
#ifndef BT_TOKENIZER_CHAR_TOKENIZER_H
#define BT_TOKENIZER_CHAR_TOKENIZER_H

#include <jansson.h>

#include "tokenizer/vocabulary.h"

/* With NULL, that of the bytes. The caller frees the text, which is NULL when memory runs out. */
char *bt_char_tokenizer_define(const char *characters, size_t length);

bt_status bt_char_tokenizer_read(const json_t *definition, bt_vocabulary *vocabulary,
                                 bool *of_bytes, bt_error *err);

/* A tokenizer.json with no merges that gives the same ids, or NULL when memory runs out. */
json_t *bt_char_tokenizer_as_bpe(const bt_vocabulary *vocabulary, bool of_bytes);

/* Appends an id for each byte, or for each character of valid UTF-8. */
bt_status bt_char_tokenizer_encode(const bt_vocabulary *vocabulary, bool of_bytes, const char *text,
                                   size_t length, bt_token_list *ids, bt_error *err);

#endif
