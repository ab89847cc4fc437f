#include "tokenizer/vocabulary.h"

#include <stdlib.h>
#include <string.h>
#include <xxhash.h>

size_t bt_table_slots(size_t count)
{
    size_t slots = 16;
    while (slots < 2 * count)
        slots *= 2;
    return slots;
}

bt_status bt_vocabulary_set(bt_vocabulary *vocabulary, int32_t id, const char *bytes, size_t length,
                            bt_error *err)
{
    size_t offset = vocabulary->bytes.count;
    if (!BT_RESERVE(vocabulary->bytes, offset + length + 1))
        return BT_OUT_OF_MEMORY(err);
    while (vocabulary->pieces.count <= (size_t)id)
        if (!BT_PUSH(vocabulary->pieces, (bt_token_text){0}))
            return BT_OUT_OF_MEMORY(err);
    if (length)
        memcpy(vocabulary->bytes.items + offset, bytes, length);
    vocabulary->bytes.count += length;
    vocabulary->pieces.items[id] = (bt_token_text){(uint32_t)offset, (uint32_t)length};
    return BT_OK;
}

/* The slot that holds these bytes, or the free one where they would go. */
static int32_t *slot_of(const bt_vocabulary *vocabulary, const char *bytes, size_t length)
{
    for (size_t hash = XXH3_64bits(bytes, length);; hash++) {
        int32_t *slot = &vocabulary->slots[hash & vocabulary->slot_mask];
        if (*slot == BT_NO_TOKEN)
            return slot;
        bt_token_text piece = vocabulary->pieces.items[*slot];
        if (piece.length == length &&
            !memcmp(vocabulary->bytes.items + piece.offset, bytes, length))
            return slot;
    }
}

bt_status bt_vocabulary_index(bt_vocabulary *vocabulary, bt_error *err)
{
    size_t slots = bt_table_slots(vocabulary->pieces.count);
    vocabulary->slots = malloc(slots * sizeof *vocabulary->slots);
    if (!vocabulary->slots)
        return BT_OUT_OF_MEMORY(err);
    vocabulary->slot_mask = slots - 1;
    for (size_t i = 0; i < slots; i++)
        vocabulary->slots[i] = BT_NO_TOKEN;
    BT_EACH(piece, vocabulary->pieces)
        if (piece->length)
            *slot_of(vocabulary, vocabulary->bytes.items + piece->offset, piece->length) =
                (int32_t)(piece - vocabulary->pieces.items);
    return BT_OK;
}

int32_t bt_vocabulary_find(const bt_vocabulary *vocabulary, const char *bytes, size_t length)
{
    return *slot_of(vocabulary, bytes, length);
}

const char *bt_vocabulary_text(const bt_vocabulary *vocabulary, int32_t id, size_t *length)
{
    bool known = id >= 0 && (size_t)id < vocabulary->pieces.count;
    *length = known ? vocabulary->pieces.items[id].length : 0;
    return known ? vocabulary->bytes.items + vocabulary->pieces.items[id].offset : "";
}

void bt_vocabulary_clear(bt_vocabulary *vocabulary)
{
    free(vocabulary->bytes.items);
    free(vocabulary->pieces.items);
    free(vocabulary->slots);
    *vocabulary = (bt_vocabulary){0};
}
