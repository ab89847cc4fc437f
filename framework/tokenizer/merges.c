#include "tokenizer/merges.h"

#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/text.h"
#include "tokenizer/definition.h"

enum { TOKEN_BYTES_MAX = 4096, WINDOW_BYTES = 2048 };

typedef struct {
    int32_t left, right, merged;
    uint32_t rank; /* from 1; 0 marks a free slot */
} merge;

struct bt_merges {
    const bt_vocabulary *vocabulary;
    merge *table;
    size_t table_mask;
    bool byte_level;
    int32_t id_of_byte[256]; /* of each byte, or without `byte_level` of each one-byte character */
    int32_t fallback_of_byte[256], unknown; /* for characters that have no token */
    bool fuses_unknown;
    bool joins_metaspace[256];
    /* By id: merging this token's own bytes gives the token. Most words are such tokens, and are
     * merged only the first time that any thread meets them. */
    atomic_bool *merges_whole;
};

static merge *slot_of(const bt_merges *merges, int32_t left, int32_t right)
{
    uint64_t pair = (uint64_t)left << 32 | (uint32_t)right;
    for (size_t hash = pair * 0x9e3779b97f4a7c15u >> 32;; hash++) {
        merge *slot = &merges->table[hash & merges->table_mask];
        if (!slot->rank || (slot->left == left && slot->right == right))
            return slot;
    }
}

/* Printable Latin-1 characters stand for themselves; U+0100 onward for the other bytes in order. */
int bt_byte_of_character(int32_t character)
{
    if ((character > 0x20 && character < 0x7f) ||
        (character > 0xa0 && character < 0x100 && character != 0xad))
        return character;
    int index = character - 0x100;
    if (index < 0 || index > 67)
        return -1;
    return index <= 0x20 ? index : index < 67 ? index - 0x21 + 0x7f : 0xad;
}

static bt_status read_token(bool byte_level, bt_vocabulary *vocabulary, const char *token,
                            int32_t id, bt_error *err)
{
    char bytes[TOKEN_BYTES_MAX];
    size_t count = 0, length = strlen(token);
    if (id == BT_NO_TOKEN || length > sizeof bytes)
        return BT_FAIL(err, BT_BAD_INPUT, "the token '%.40s' is too long or has no valid id",
                       token);
    if (!byte_level)
        return bt_vocabulary_set(vocabulary, id, token, length, err);
    for (size_t at = 0; at < length;) {
        int32_t character;
        at += bt_utf8_next(token + at, length - at, &character);
        int byte = bt_byte_of_character(character);
        if (byte < 0)
            return BT_OK; /* no text can reach it */
        bytes[count++] = (char)byte;
    }
    return bt_vocabulary_set(vocabulary, id, bytes, count, err);
}

static bt_status read_vocabulary(bt_merges *merges, const json_t *model, bt_vocabulary *vocabulary,
                                 bt_error *err)
{
    json_t *tokens = json_object_get(model, "vocab"), *id;
    const char *token;
    json_object_foreach(tokens, token, id)
        BT_TRY(err, read_token(merges->byte_level, vocabulary, token,
                               bt_json_token_id(id, json_object_size(tokens)), err));
    if (!vocabulary->pieces.count)
        return BT_FAIL(err, BT_BAD_INPUT, "model.vocab is missing or empty");
    BT_TRY(err, bt_vocabulary_index(vocabulary, err));

    const char *unknown = json_string_value(json_object_get(model, "unk_token"));
    bool falls_back = json_is_true(json_object_get(model, "byte_fallback"));
    merges->unknown =
        unknown ? bt_vocabulary_find(vocabulary, unknown, strlen(unknown)) : BT_NO_TOKEN;
    merges->fuses_unknown = json_is_true(json_object_get(model, "fuse_unk"));
    for (int byte = 0; byte < 256; byte++) {
        char name[sizeof "<0xFF>"];
        snprintf(name, sizeof name, "<0x%02X>", (unsigned char)byte);
        merges->fallback_of_byte[byte] =
            falls_back ? bt_vocabulary_find(vocabulary, name, strlen(name)) : BT_NO_TOKEN;
        merges->id_of_byte[byte] = bt_vocabulary_find(vocabulary, &(char){(char)byte}, 1);
        if (merges->byte_level && merges->id_of_byte[byte] == BT_NO_TOKEN &&
            (unknown || falls_back))
            return BT_FAIL(
                err, BT_BAD_INPUT,
                "model.%s for the missing bytes of a ByteLevel vocabulary is not supported",
                unknown ? "unk_token" : "byte_fallback");
    }
    merges->merges_whole = calloc(vocabulary->pieces.count, sizeof *merges->merges_whole);
    if (!merges->merges_whole)
        return BT_OUT_OF_MEMORY(err);
    bool ignore_merges = json_is_true(json_object_get(model, "ignore_merges"));
    for (size_t i = 0; i < vocabulary->pieces.count; i++)
        merges->merges_whole[i] = ignore_merges;
    return BT_OK;
}

static int32_t id_of(const json_t *tokens, const char *token)
{
    return bt_json_token_id(json_object_get(tokens, token), json_object_size(tokens));
}

/* An entry is "left right" or ["left", "right"]. */
static bool parse_merge(const json_t *tokens, const json_t *entry, merge *out)
{
    const char *left = json_string_value(json_is_array(entry) ? json_array_get(entry, 0) : entry);
    const char *space = left && !json_is_array(entry) ? strchr(left, ' ') : NULL;
    const char *right = space ? space + 1 : json_string_value(json_array_get(entry, 1));
    if (!left || !right || strlen(left) + strlen(right) > TOKEN_BYTES_MAX)
        return false;
    char joined[TOKEN_BYTES_MAX + 1];
    char *middle = mempcpy(joined, left, space ? (size_t)(space - left) : strlen(left));
    *middle = '\0';
    out->left = id_of(tokens, joined);
    out->right = id_of(tokens, right);
    memcpy(middle, right, strlen(right) + 1);
    out->merged = id_of(tokens, joined);
    return out->left != BT_NO_TOKEN && out->right != BT_NO_TOKEN && out->merged != BT_NO_TOKEN;
}

static bool starts_with_metaspace(const char *text, size_t length)
{
    return length >= strlen(BT_METASPACE) && !memcmp(text, BT_METASPACE, strlen(BT_METASPACE));
}

static void note_metaspace_merge(bt_merges *merges, merge added)
{
    const bt_vocabulary *vocabulary = merges->vocabulary;
    bt_token_text left = vocabulary->pieces.items[added.left],
                  right = vocabulary->pieces.items[added.right];
    const char *name = vocabulary->bytes.items + left.offset;
    if (!left.length ||
        !starts_with_metaspace(vocabulary->bytes.items + right.offset, right.length))
        return;
    merges->joins_metaspace[(unsigned char)name[left.length - 1]] = true;
    /* The names of byte tokens and of the unknown token do not end as their text does. */
    if (memmem(name, left.length, "<0x", 3) ||
        (merges->unknown != BT_NO_TOKEN && name[left.length - 1] == '>'))
        memset(merges->joins_metaspace + 0x80, true, 0x80);
}

bool bt_merges_join_metaspace(const bt_merges *merges, char byte)
{
    unsigned char index = (unsigned char)byte;
    return merges->joins_metaspace[index] ||
           (index < 0x80 && merges->id_of_byte[index] == BT_NO_TOKEN);
}

bt_status bt_merges_read(const json_t *model, bool byte_level, bt_vocabulary *vocabulary,
                         bt_merges **out, bt_error *err)
{
    bt_merges *merges = *out = calloc(1, sizeof *merges);
    if (!merges)
        return BT_OUT_OF_MEMORY(err);
    merges->vocabulary = vocabulary;
    merges->byte_level = byte_level;
    BT_TRY(err, read_vocabulary(merges, model, vocabulary, err));

    const json_t *entries = json_object_get(model, "merges"), *entry;
    if (!json_is_array(entries))
        return BT_FAIL(err, BT_BAD_INPUT, "model.merges is missing");
    merges->table_mask = bt_table_slots(json_array_size(entries)) - 1;
    merges->table = calloc(merges->table_mask + 1, sizeof *merges->table);
    if (!merges->table)
        return BT_OUT_OF_MEMORY(err);
    size_t index;
    json_array_foreach(entries, index, entry) {
        merge parsed = {.rank = (uint32_t)index + 1};
        if (!parse_merge(json_object_get(model, "vocab"), entry, &parsed))
            return BT_FAIL(err, BT_BAD_INPUT, "merge %zu is not a pair of tokens in model.vocab",
                           index + 1);
        *slot_of(merges, parsed.left, parsed.right) = parsed;
        if (!byte_level)
            note_metaspace_merge(merges, parsed);
    }
    if (json_is_true(json_object_get(model, "ignore_merges")) ||
        bt_vocabulary_find(vocabulary, BT_METASPACE, strlen(BT_METASPACE)) == BT_NO_TOKEN)
        memset(merges->joins_metaspace, true, sizeof merges->joins_metaspace);
    return BT_OK;
}

void bt_merges_destroy(bt_merges *merges)
{
    if (!merges)
        return;
    free(merges->table);
    free(merges->merges_whole);
    free(merges);
}

/* The merge of the symbol at `position` with the next one, if there is one. */
static const merge *merge_at(const bt_merges *merges, const bt_merge_scratch *scratch,
                             int32_t position)
{
    const bt_symbol *symbols = scratch->symbols.items;
    if (position < 0 || symbols[position].id == BT_NO_TOKEN ||
        (size_t)symbols[position].next == scratch->symbols.count)
        return NULL;
    const merge *found = slot_of(merges, symbols[position].id, symbols[symbols[position].next].id);
    return found->rank ? found : NULL;
}

static void offer(const bt_merges *merges, bt_merge_scratch *scratch, int32_t position)
{
    const merge *found = merge_at(merges, scratch, position);
    if (!found)
        return;
    uint64_t entry = (uint64_t)found->rank << 32 | (uint32_t)position, *heap = scratch->queue.items;
    size_t at = scratch->queue.count++;
    for (; at > 0 && heap[(at - 1) / 2] > entry; at = (at - 1) / 2)
        heap[at] = heap[(at - 1) / 2];
    heap[at] = entry;
}

static uint64_t take_first(bt_merge_scratch *scratch)
{
    size_t count = --scratch->queue.count, at = 0;
    uint64_t *heap = scratch->queue.items, first = heap[0], last = heap[count];
    for (size_t child = 1; child < count; at = child, child = 2 * child + 1) {
        child += child + 1 < count && heap[child + 1] < heap[child];
        if (heap[child] >= last)
            break;
        heap[at] = heap[child];
    }
    heap[at] = last;
    return first;
}

/* The lowest rank goes first, and the leftmost among equals. */
static void merge_symbols(const bt_merges *merges, bt_merge_scratch *scratch)
{
    bt_symbol *symbols = scratch->symbols.items;
    for (size_t position = 0; position < scratch->symbols.count; position++)
        offer(merges, scratch, (int32_t)position);
    while (scratch->queue.count) {
        uint64_t entry = take_first(scratch);
        int32_t position = (int32_t)(entry & UINT32_MAX);
        const merge *found = merge_at(merges, scratch, position);
        if (!found || found->rank != entry >> 32)
            continue; /* one of the pair has changed since it was queued */
        bt_symbol *left = &symbols[position], *right = &symbols[left->next];
        left->id = found->merged;
        left->next = right->next;
        right->id = BT_NO_TOKEN;
        if ((size_t)left->next < scratch->symbols.count)
            symbols[left->next].previous = position;
        offer(merges, scratch, left->previous);
        offer(merges, scratch, position);
    }
}

/* Leaves the tokens of these bytes in the scratch's list of symbols. False if memory runs out. */
static bool merge_bytes(const bt_merges *merges, const char *bytes, size_t length,
                        bt_merge_scratch *scratch)
{
    /* Each merge takes one entry from the queue and adds at most two. */
    if (length >= INT32_MAX || !BT_RESERVE(scratch->symbols, length) ||
        !BT_RESERVE(scratch->queue, 2 * length))
        return false;
    int32_t count = 0;
    for (int32_t offset = 0; (size_t)offset < length; offset++) {
        int32_t id = merges->id_of_byte[(unsigned char)bytes[offset]];
        /* The reference library also drops a byte that has no token. */
        scratch->symbols.items[count] = (bt_symbol){id, offset, count - 1, count + 1};
        count += id != BT_NO_TOKEN;
    }
    scratch->symbols.count = count;
    merge_symbols(merges, scratch);
    return true;
}

/* Tokens are a word's encoding exactly when each neighbouring two are the encoding of their own
 * bytes. So windows that agree on the token at which they overlap join into the true result, and a
 * long word takes linear time. Where they disagree, the word starts over with wider windows. */
static bool merge_in_windows(const bt_merges *merges, const char *word, size_t length,
                             size_t window, bt_merge_scratch *scratch, bt_token_list *ids)
{
    size_t first_id = ids->count;
    int32_t overlap = BT_NO_TOKEN;
    for (size_t start = 0;
         merge_bytes(merges, word + start, BT_MIN(window, length - start), scratch);) {
        const bt_symbol *symbols = scratch->symbols.items;
        bool last = length - start <= window, agrees = start == 0 || symbols[0].id == overlap;
        size_t at = 0, count = scratch->symbols.count;
        for (; at < count && (last || (size_t)symbols[at].offset < window / 8 * 7);
             at = symbols[at].next)
            ids->items[ids->count++] = symbols[at].id;
        if (agrees && last)
            return true;
        if (!agrees || at == count) {
            ids->count = first_id;
            return merge_in_windows(merges, word, length, 4 * window, scratch, ids);
        }
        overlap = symbols[at].id;
        start += symbols[at].offset;
    }
    return false;
}

static void add_symbol(bt_merge_scratch *scratch, int32_t id)
{
    int32_t index = (int32_t)scratch->symbols.count++;
    scratch->symbols.items[index] = (bt_symbol){id, .previous = index - 1, .next = index + 1};
}

static bool add_fallback_bytes(const bt_merges *merges, const char *bytes, size_t length,
                               bt_merge_scratch *scratch)
{
    for (size_t i = 0; i < length; i++)
        if (merges->fallback_of_byte[(unsigned char)bytes[i]] == BT_NO_TOKEN)
            return false;
    for (size_t i = 0; i < length; i++)
        add_symbol(scratch, merges->fallback_of_byte[(unsigned char)bytes[i]]);
    return true;
}

/* SentencePiece-style BPE starts from characters. One that has no token falls back to its bytes, or
 * to the unknown token, or is dropped. As in the reference, the unknown token is written only
 * before the next character that has a token. */
static bool merge_characters(const bt_merges *merges, const char *word, size_t length,
                             bt_merge_scratch *scratch, bt_token_list *ids)
{
    if (length >= INT32_MAX || !BT_RESERVE(scratch->symbols, length) ||
        !BT_RESERVE(scratch->queue, 2 * length))
        return false;
    scratch->symbols.count = 0;
    bool owes_unknown = false;
    for (size_t at = 0, size; at < length; at += size) {
        size = bt_utf8_next(word + at, length - at, &(int32_t){0});
        int32_t id = size == 1 ? merges->id_of_byte[(unsigned char)word[at]]
                               : bt_vocabulary_find(merges->vocabulary, word + at, size);
        if (id == BT_NO_TOKEN && add_fallback_bytes(merges, word + at, size, scratch))
            continue;
        if (owes_unknown && (id != BT_NO_TOKEN || !merges->fuses_unknown))
            add_symbol(scratch, merges->unknown);
        owes_unknown = id == BT_NO_TOKEN && merges->unknown != BT_NO_TOKEN;
        if (id != BT_NO_TOKEN)
            add_symbol(scratch, id);
    }
    if (owes_unknown)
        add_symbol(scratch, merges->unknown);
    merge_symbols(merges, scratch);
    for (size_t at = 0; at < scratch->symbols.count; at = (size_t)scratch->symbols.items[at].next)
        ids->items[ids->count++] = scratch->symbols.items[at].id;
    return true;
}

static bool encode_word(const bt_merges *merges, const char *word, size_t length,
                        bt_merge_scratch *scratch, bt_token_list *ids)
{
    size_t first_id = ids->count;
    int32_t whole = bt_vocabulary_find(merges->vocabulary, word, length);
    if (whole != BT_NO_TOKEN && merges->merges_whole[whole]) {
        ids->items[ids->count++] = whole;
        return true;
    }
    if (!(merges->byte_level ? merge_in_windows(merges, word, length, WINDOW_BYTES, scratch, ids)
                             : merge_characters(merges, word, length, scratch, ids)))
        return false;
    if (ids->count == first_id + 1 && ids->items[first_id] == whole)
        merges->merges_whole[whole] = true;
    return true;
}

/* SentencePiece-style tokenizers have no pre-tokenizer, so their "word" is a whole document. It is
 * split before each metaspace that no merge can cross, which gives the same ids from short words
 * that are mostly whole tokens. */
bt_status bt_merges_encode(const bt_merges *merges, const char *word, size_t length,
                           bt_merge_scratch *scratch, bt_token_list *ids, bt_error *err)
{
    if (!BT_RESERVE(*ids, ids->count + length))
        return BT_OUT_OF_MEMORY(err);
    size_t done = 0;
    for (size_t at = 1; !merges->byte_level && at < length; at++) {
        if (word[at] != *BT_METASPACE || !starts_with_metaspace(word + at, length - at) ||
            bt_merges_join_metaspace(merges, word[at - 1]))
            continue;
        if (!encode_word(merges, word + done, at - done, scratch, ids))
            return BT_OUT_OF_MEMORY(err);
        done = at;
    }
    return encode_word(merges, word + done, length - done, scratch, ids) ? BT_OK
                                                                         : BT_OUT_OF_MEMORY(err);
}
