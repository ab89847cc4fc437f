/* Byte-level BPE from a tokenizer.json: added tokens, then the normalizer, then words, then
 * merges. The post-processor is not applied, so no special token is added. */
#ifndef BT_TOKENIZER_BPE_H
#define BT_TOKENIZER_BPE_H

#include <jansson.h>

#include "tokenizer/vocabulary.h"

typedef struct bt_bpe bt_bpe;

/* Fills the vocabulary, and borrows it. The caller destroys *out, even after a failure. */
bt_status bt_bpe_read(const json_t *definition, bt_vocabulary *vocabulary, bt_bpe **out,
                      bt_error *err);
void bt_bpe_destroy(bt_bpe *bpe); /* accepts NULL */

/* As their bt_tokenizer namesakes, for valid UTF-8 and on one thread. */
int32_t bt_bpe_added_token(const bt_bpe *bpe, const char *name);
bt_status bt_bpe_encode(const bt_bpe *bpe, const char *text, size_t length, bt_token_list *ids,
                        bt_error *err);
size_t bt_bpe_next_cut(const bt_bpe *bpe, const char *text, size_t length, size_t from);

#endif
