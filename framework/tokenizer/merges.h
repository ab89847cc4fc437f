/* The BPE model: from the bytes of one word to its ids. */
#ifndef BT_TOKENIZER_MERGES_H
#define BT_TOKENIZER_MERGES_H

#include <jansson.h>

#include "tokenizer/vocabulary.h"

typedef struct bt_merges bt_merges;

typedef struct {
    int32_t id;     /* BT_NO_TOKEN once it has been merged into its left neighbour */
    int32_t offset; /* of its first byte */
    int32_t previous, next;
} bt_symbol;

/* One thread's scratch space. Start it as {0} and free both arrays. */
typedef struct {
    BT_ARRAY(bt_symbol) symbols;
    BT_ARRAY(uint64_t) queue; /* a heap of rank << 32 | position */
} bt_merge_scratch;

/* Reads the "model" of a tokenizer.json, and fills and indexes the vocabulary, which it borrows.
 * With `byte_level` that holds the bytes for which the tokens' names stand, and otherwise the
 * names. The caller destroys *out, even after a failure. */
bt_status bt_merges_read(const json_t *model, bool byte_level, bt_vocabulary *vocabulary,
                         bt_merges **out, bt_error *err);
void bt_merges_destroy(bt_merges *merges); /* accepts NULL */

/* Appends a word's ids. */
bt_status bt_merges_encode(const bt_merges *merges, const char *word, size_t length,
                           bt_merge_scratch *scratch, bt_token_list *ids, bt_error *err);

/* Can a merge join a character that ends with this byte to a metaspace after it? */
bool bt_merges_join_metaspace(const bt_merges *merges, char byte);

/* The byte for which a character of a token's name stands, or -1. */
enum { BT_BYTE_CHARACTERS_END = 0x144 };
int bt_byte_of_character(int32_t character);

#endif
