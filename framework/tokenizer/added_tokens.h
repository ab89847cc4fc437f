/* The "added_tokens" of a tokenizer.json, which are cut out of the text before BPE sees it. */
#ifndef BT_TOKENIZER_ADDED_TOKENS_H
#define BT_TOKENIZER_ADDED_TOKENS_H

#include <stdint.h>

#include "base/text.h"

typedef struct {
    char *pattern; /* the content, after the normalizer if the token is `normalized` */
    size_t length;
    int32_t id;
    bool lstrip, rstrip, single_word;
} bt_added_token;

/* Start it as {0}. */
typedef struct {
    BT_ARRAY(bt_added_token) tokens; /* sorted by pattern */
    bool starts_with[256];
} bt_added_tokens;

/* Copies the pattern, which is not empty. False when memory runs out. */
bool bt_added_tokens_add(bt_added_tokens *set, bt_added_token token);

/* Call it once all are added. */
void bt_added_tokens_sort(bt_added_tokens *set);
void bt_added_tokens_clear(bt_added_tokens *set);

typedef struct {
    size_t start, end; /* with the whitespace that lstrip and rstrip take in */
    size_t resume;     /* where the search goes on */
    int32_t id;
} bt_added_match;

/* Replaces the last match, or {0} at first, by the next leftmost-longest one. False at the end. */
bool bt_added_tokens_next(const bt_added_tokens *set, const char *text, size_t length,
                          bt_added_match *match);

#endif
