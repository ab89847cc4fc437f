/* The pipeline of a BPE tokenizer.json: added tokens, normalizer, pre-tokenizer, merges. It is
 * byte-level (GPT-2, Llama 3, Qwen) or SentencePiece-style (Llama 2, Mistral, Gemma). The
 * post-processor is not applied, so no special token is added. */
#ifndef BT_TOKENIZER_BPE_H
#define BT_TOKENIZER_BPE_H

#include <jansson.h>

#include "tokenizer/vocabulary.h"

typedef struct bt_bpe bt_bpe;

/* Fills `texts` with each id's decoded bytes, and borrows it. The caller destroys *out, even after
 * a failure. */
bt_status bt_bpe_read(const json_t *definition, bt_vocabulary *texts, bt_bpe **out, bt_error *err);
void bt_bpe_destroy(bt_bpe *bpe); /* accepts NULL */

/* Appends the ids of valid UTF-8, on one thread. `continues` and `ranges`, which may be NULL, are
 * as for bt_tokenizer_encode_more() and bt_tokenizer_encode_ranges(). */
bt_status bt_bpe_encode(const bt_bpe *bpe, const char *text, size_t length, bool continues,
                        bt_text_ranges *ranges, bt_token_list *ids, bt_error *err);

/* As their bt_tokenizer namesakes. */
int32_t bt_bpe_added_token(const bt_bpe *bpe, const char *name);
bool bt_bpe_is_added(const bt_bpe *bpe, int32_t id);
int32_t bt_bpe_find(const bt_bpe *bpe, const char *name);
const char *bt_bpe_name(const bt_bpe *bpe, int32_t id, size_t *length);
const char *bt_bpe_first_piece(const bt_bpe *bpe, int32_t id, size_t *length);
bool bt_bpe_is_byte_token(const bt_bpe *bpe, int32_t id);
size_t bt_bpe_next_cut(const bt_bpe *bpe, const char *text, size_t length, size_t from);

#endif
