/* Token ids and their bytes, looked up either way. */
#ifndef BT_TOKENIZER_VOCABULARY_H
#define BT_TOKENIZER_VOCABULARY_H

#include <stdint.h>

#include "base/array.h"
#include "base/error.h"

enum { BT_NO_TOKEN = -1 };

typedef BT_ARRAY(int32_t) bt_token_list;

/* Of bytes or of tokens. */
typedef struct {
    size_t start, end;
} bt_text_range;

typedef BT_ARRAY(bt_text_range) bt_text_ranges;

typedef struct {
    uint32_t offset, length;
} bt_token_text;

/* Start it as {0}. */
typedef struct {
    BT_ARRAY(char) bytes;
    BT_ARRAY(bt_token_text) pieces; /* by id */
    int32_t *slots;                 /* a hash table of ids */
    size_t slot_mask;
} bt_vocabulary;

bt_status bt_vocabulary_set(bt_vocabulary *vocabulary, int32_t id, const char *bytes, size_t length,
                            bt_error *err);

/* Makes the pieces set so far, and no later ones, known to bt_vocabulary_find(). Call it once. */
bt_status bt_vocabulary_index(bt_vocabulary *vocabulary, bt_error *err);

/* No bytes for an id that it lacks. */
const char *bt_vocabulary_text(const bt_vocabulary *vocabulary, int32_t id, size_t *length);

int32_t bt_vocabulary_find(const bt_vocabulary *vocabulary, const char *bytes, size_t length);
void bt_vocabulary_clear(bt_vocabulary *vocabulary);

/* A power of two that leaves a hash table of `count` entries at most half full. */
size_t bt_table_slots(size_t count);

#endif
