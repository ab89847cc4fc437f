/* The streaming detokenizer: gives whole characters, with U+FFFD for bytes that form none, up to
 * the first stop string. */
#ifndef BT_INFER_DETOKENIZER_H
#define BT_INFER_DETOKENIZER_H

#include "base/text.h"
#include "tokenizer/tokenizer.h"

enum { BT_MAX_STOPS = 16, BT_MAX_STOP_BYTES = 256 };

/* The strings are borrowed, and none is empty. */
typedef struct {
    int count;
    const char *strings[BT_MAX_STOPS];
} bt_stops;

/* Start it as {0}, and free its text. */
typedef struct {
    bt_text text;
    size_t settled; /* the text before this is final; the rest may be the start of a stop string */
    bool stopped;
    char partial[4];
    size_t partial_length;
    bool at_start; /* set it if the next token begins a text, and does not continue a prompt */
    /* The open run of byte-fallback tokens. If any of it is not UTF-8, each token becomes U+FFFD.
     */
    size_t run_start, run_tokens;
    bool run_is_invalid;
} bt_detokenizer;

/* All return false when memory runs out. bt_detokenizer_end makes all remaining text final. */
bool bt_detokenizer_add(bt_detokenizer *t, const char *bytes, size_t length, const bt_stops *stops);
bool bt_detokenizer_add_token(bt_detokenizer *t, const bt_tokenizer *tokenizer, int32_t token,
                              const bt_stops *stops);
bool bt_detokenizer_end(bt_detokenizer *t);

#endif
