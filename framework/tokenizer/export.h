/* A tokenizer's part of a Hugging Face folder. */
#ifndef BT_TOKENIZER_EXPORT_H
#define BT_TOKENIZER_EXPORT_H

#include "tokenizer/tokenizer.h"

/* Writes the files that it came with, changed only by what the spec set and by what they lack for
 * transformers to chat and stop as we do. */
bt_status bt_tokenizer_export(const bt_tokenizer *tokenizer, const char *folder, bt_error *err);

/* Sets bos_token_id, eos_token_id and pad_token_id in a model's config: as the spec set them, else
 * as they were imported, else from the tokenizer, which may be NULL. With no such token the first
 * two are null, since transformers' defaults name other models' ids. */
void bt_tokenizer_export_ids(const bt_tokenizer *tokenizer, int64_t vocab, json_t *config);

#endif
