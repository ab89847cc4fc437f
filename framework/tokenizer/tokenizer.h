/* Text to token ids and back: bytes, characters, or BPE from a tokenizer.json. */
#ifndef BT_TOKENIZER_TOKENIZER_H
#define BT_TOKENIZER_TOKENIZER_H

#include <stddef.h>
#include <stdint.h>

#include "tokenizer/special_tokens.h"

typedef struct bt_tokenizer bt_tokenizer;

/* `name` is "bytes", or the path of a tokenizer.json or of its folder. On success the caller owns
 * *out. */
bt_status bt_tokenizer_open(const char *name, bt_tokenizer **out, bt_error *err);

/* The character tokenizer whose ids number the characters of this UTF-8 text. */
bt_status bt_tokenizer_of_characters(const char *characters, size_t length, bt_tokenizer **out,
                                     bt_error *err);

/* Keeps the tokenizer in a checkpoint's folder, durably, and reads it back. Loading from a
 * folder that keeps none succeeds with *out NULL. */
bt_status bt_tokenizer_save(const bt_tokenizer *tokenizer, const char *folder, bt_error *err);
bt_status bt_tokenizer_load(const char *folder, bt_tokenizer **out, bt_error *err);

/* One of a kind that we cannot run loads too, since a model trained on token files only hands it
 * on. This refuses such a one, as encoding does. */
bt_status bt_tokenizer_check(const bt_tokenizer *tokenizer, bt_error *err);

/* Checkpoints keep the settings, so that generation and export follow them. */
bt_status bt_tokenizer_configure(bt_tokenizer *tokenizer, const bt_tokenizer_settings *settings,
                                 bt_error *err);

/* Saves the files that it came from, and a tokenizer.json whatever its kind, without the settings.
 */
bt_status bt_tokenizer_save_for_others(const bt_tokenizer *tokenizer, const char *folder,
                                       bt_error *err);

void bt_tokenizer_destroy(bt_tokenizer *tokenizer); /* accepts NULL */

int64_t bt_tokenizer_vocab(const bt_tokenizer *tokenizer); /* its highest id, plus one */

const bt_model_files *bt_tokenizer_files(const bt_tokenizer *tokenizer);
const bt_special_tokens *bt_tokenizer_special(const bt_tokenizer *tokenizer);

/* Each is BT_NO_TOKEN where the tokenizer has no such token. */
int32_t bt_tokenizer_added_token(const bt_tokenizer *tokenizer, const char *name);
int32_t bt_tokenizer_eos(const bt_tokenizer *tokenizer); /* follows a document */
int32_t bt_tokenizer_bos(const bt_tokenizer *tokenizer); /* if one comes before a prompt */

bool bt_tokenizer_is_added(const bt_tokenizer *tokenizer, int32_t id);

/* A special token as it is written in a template or a config; undefined for BT_NO_TOKEN. */
bt_var bt_tokenizer_name(const bt_tokenizer *tokenizer, int32_t id);

/* Appends the ids of a prompt or a document after the BOS, which is not doubled if the text begins
 * with it. */
bt_status bt_tokenizer_encode_with_bos(const bt_tokenizer *tokenizer, const char *text,
                                       size_t length, bt_token_list *ids, bt_error *err);

/* Appends the text's ids, using threads for a long one. */
bt_status bt_tokenizer_encode(const bt_tokenizer *tokenizer, const char *text, size_t length,
                              bt_token_list *ids, bt_error *err);

/* The same for text that goes on from earlier text, so that no metaspace is prepended to it. */
bt_status bt_tokenizer_encode_more(const bt_tokenizer *tokenizer, const char *text, size_t length,
                                   bt_token_list *ids, bt_error *err);

/* Appends the text's ids, and turns ascending ranges of its bytes into the ranges of `ids` whose
 * tokens overlap them. */
bt_status bt_tokenizer_encode_ranges(const bt_tokenizer *tokenizer, const char *text, size_t length,
                                     bt_text_ranges *ranges, bt_token_list *ids, bt_error *err);

/* The first place after `from` where encoding the text before it, and then more, gives the ids of
 * the whole, whatever follows the text; `length` if there is none. */
size_t bt_tokenizer_next_cut(const bt_tokenizer *tokenizer, const char *text, size_t length,
                             size_t from);

/* Equal for tokenizers with the same definition. */
uint64_t bt_tokenizer_identity(const bt_tokenizer *tokenizer);

/* The bytes of one id, owned by the tokenizer; none for an id that it lacks. */
const char *bt_tokenizer_piece(const bt_tokenizer *tokenizer, int32_t id, size_t *length);

/* The same as a text's first token, from which SentencePiece-style decoders strip a space. */
const char *bt_tokenizer_first_piece(const bt_tokenizer *tokenizer, int32_t id, size_t *length);

/* Is it one of byte fallback's tokens, such as <0x0A>? A run of those decodes as a whole. */
bool bt_tokenizer_is_byte_token(const bt_tokenizer *tokenizer, int32_t id);

#endif
