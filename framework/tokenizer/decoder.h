/* The "decoder" of a SentencePiece-style tokenizer.json: Replace, ByteFallback, Fuse, Strip and
 * Metaspace. Each acts on one token at a time, or on the start of the text, so a token's text is
 * worked out once. */
#ifndef BT_TOKENIZER_DECODER_H
#define BT_TOKENIZER_DECODER_H

#include "tokenizer/normalizer.h"

/* Start it as {0}. It owns no memory. */
typedef struct {
    bt_normalizer replacements;
    bool byte_fallback, fuses;
    enum {
        BT_STRIP_NOTHING,
        BT_STRIP_ONE_SPACE,
        BT_STRIP_METASPACES
    } strips; /* of a text's first token */
} bt_token_decoder;

bt_status bt_token_decoder_read(const json_t *definition, bt_token_decoder *decoder, bt_error *err);

/* Rewrites a token's name into its text, or into its text as the `first` token. False when memory
 * runs out. */
bool bt_token_decoder_run(const bt_token_decoder *decoder, bool first, bt_text *token);

/* The byte of a token named as <0x0A> is, or -1. */
int bt_byte_of_token(const char *name, size_t length);

#endif
