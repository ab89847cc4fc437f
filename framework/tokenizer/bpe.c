#include "tokenizer/bpe.h"

#include <stdlib.h>
#include <string.h>
#include <utf8proc.h>

#include "tokenizer/merges.h"
#include "tokenizer/pre_tokenizer.h"

/* Tokens that are cut out of the text before it is split into words. */
typedef struct {
    BT_ARRAY(int32_t) ids;
    bool starts_with[256];
} added_tokens;

struct bt_bpe {
    const bt_vocabulary *vocabulary;
    added_tokens raw, normalized; /* looked for before the normalizer, and after it */
    bool added_token_spans_cut;
    bool composes; /* to NFC */
    bt_pre_tokenizer *pre_tokenizer;
    bt_merges *merges;
};

static bt_status check_model(const json_t *model, bt_error *err)
{
    static const char *const unsupported[] = {"byte_fallback", "dropout",
                                              "continuing_subword_prefix", "end_of_word_suffix"};
    if (!json_is_object(model))
        return BT_FAIL(err, BT_BAD_INPUT, "it has no \"model\", so it is not a tokenizer.json");
    /* Old files name no type. */
    if (json_object_get(model, "type") && strcmp(bt_json_type(model), "BPE") != 0)
        return BT_FAIL(err, BT_BAD_INPUT, "the model %s is not supported", bt_json_type(model));
    for (size_t i = 0; i < BT_COUNT(unsupported); i++) {
        const json_t *value = json_object_get(model, unsupported[i]);
        if (json_is_true(value) || json_number_value(value) != 0 || json_string_length(value))
            return BT_FAIL(err, BT_BAD_INPUT, "model.%s is not supported", unsupported[i]);
    }
    return BT_OK;
}

static bt_status read_normalizer(bt_bpe *bpe, const json_t *part, bt_error *err)
{
    const char *type = bt_json_type(part);
    const json_t *parts = json_object_get(part, "normalizers");
    if (strcmp(type, "NFC") == 0)
        bpe->composes = true;
    else if (json_is_object(part) && strcmp(type, "Sequence") != 0)
        return BT_FAIL(err, BT_BAD_INPUT, "the normalizer %s is not supported", type);
    for (size_t i = 0; i < json_array_size(parts); i++)
        BT_TRY(err, read_normalizer(bpe, json_array_get(parts, i), err));
    return BT_OK;
}

static bt_status read_added_token(bt_bpe *bpe, const json_t *token, size_t token_count,
                                  bt_vocabulary *vocabulary, bt_error *err)
{
    static const char *const unsupported[] = {"single_word", "lstrip", "rstrip"};
    const char *content = json_string_value(json_object_get(token, "content"));
    int32_t id = bt_json_token_id(json_object_get(token, "id"), token_count);
    if (!content || !*content || id == BT_NO_TOKEN)
        return BT_FAIL(err, BT_BAD_INPUT, "an added token lacks its content or a valid id");
    for (size_t i = 0; i < BT_COUNT(unsupported); i++)
        if (json_is_true(json_object_get(token, unsupported[i])))
            return BT_FAIL(err, BT_BAD_INPUT, "%s on the added token '%.40s' is not supported",
                           unsupported[i], content);
    added_tokens *set =
        json_is_true(json_object_get(token, "normalized")) ? &bpe->normalized : &bpe->raw;
    if (!BT_PUSH(set->ids, id))
        return BT_OUT_OF_MEMORY(err);
    set->starts_with[(unsigned char)*content] = true;
    bpe->added_token_spans_cut |= strpbrk(content, " \n") || strstr(content, BT_IDEOGRAPHIC_STOP);
    return bt_vocabulary_set(vocabulary, id, content, strlen(content), err);
}

bt_status bt_bpe_read(const json_t *definition, bt_vocabulary *vocabulary, bt_bpe **out,
                      bt_error *err)
{
    bt_bpe *bpe = *out = calloc(1, sizeof *bpe);
    if (!bpe)
        return BT_OUT_OF_MEMORY(err);
    bpe->vocabulary = vocabulary;
    const json_t *model = json_object_get(definition, "model");
    BT_TRY(err, check_model(model, err));
    BT_TRY(err, read_normalizer(bpe, json_object_get(definition, "normalizer"), err));
    BT_TRY(err, bt_pre_tokenizer_read(json_object_get(definition, "pre_tokenizer"),
                                      &bpe->pre_tokenizer, err));
    BT_TRY(err, bt_merges_read(model, vocabulary, &bpe->merges, err));

    const json_t *added = json_object_get(definition, "added_tokens");
    size_t token_count = vocabulary->pieces.count + json_array_size(added);
    for (size_t i = 0; i < json_array_size(added); i++)
        BT_TRY(err, read_added_token(bpe, json_array_get(added, i), token_count, vocabulary, err));
    return BT_OK;
}

void bt_bpe_destroy(bt_bpe *bpe)
{
    if (!bpe)
        return;
    free(bpe->raw.ids.items);
    free(bpe->normalized.ids.items);
    bt_pre_tokenizer_destroy(bpe->pre_tokenizer);
    bt_merges_destroy(bpe->merges);
    free(bpe);
}

/* The length of the longest added token at the start of the text, or 0. */
static size_t match_added(const bt_bpe *bpe, const added_tokens *set, const char *text,
                          size_t length, int32_t *id)
{
    size_t longest = 0;
    BT_EACH(candidate, set->ids) {
        bt_token_text piece = bpe->vocabulary->pieces.items[*candidate];
        if (piece.length > longest && piece.length <= length &&
            memcmp(text, bpe->vocabulary->bytes.items + piece.offset, piece.length) == 0) {
            longest = piece.length;
            *id = *candidate;
        }
    }
    return longest;
}

int32_t bt_bpe_added_token(const bt_bpe *bpe, const char *name)
{
    size_t length = strlen(name);
    int32_t id = BT_NO_TOKEN;
    bool found = match_added(bpe, &bpe->raw, name, length, &id) == length ||
                 match_added(bpe, &bpe->normalized, name, length, &id) == length;
    return found ? id : BT_NO_TOKEN;
}

typedef struct {
    const bt_bpe *bpe;
    bt_merge_scratch scratch;
    bt_token_list *ids;
} encoding;

typedef bt_status encode_step(encoding *e, const char *text, size_t length, bt_error *err);

static bt_status encode_around(encoding *e, const added_tokens *set, encode_step *encode_between,
                               const char *text, size_t length, bt_error *err)
{
    size_t done = 0;
    for (size_t at = 0; set->ids.count && at < length; at = BT_MAX(at + 1, done)) {
        if (!set->starts_with[(unsigned char)text[at]])
            continue;
        int32_t id = BT_NO_TOKEN;
        size_t matched = match_added(e->bpe, set, text + at, length - at, &id);
        if (!matched)
            continue;
        BT_TRY(err, encode_between(e, text + done, at - done, err));
        if (!BT_PUSH(*e->ids, id))
            return BT_OUT_OF_MEMORY(err);
        done = at + matched;
    }
    return encode_between(e, text + done, length - done, err);
}

static bt_status encode_word(void *context, const char *word, size_t length, bt_error *err)
{
    encoding *e = context;
    return bt_merges_encode(e->bpe->merges, word, length, &e->scratch, e->ids, err);
}

static bt_status encode_words(encoding *e, const char *text, size_t length, bt_error *err)
{
    return bt_pre_tokenizer_split(e->bpe->pre_tokenizer, text, length, encode_word, e, err);
}

static bt_status encode_normalized(encoding *e, const char *text, size_t length, bt_error *err)
{
    uint8_t *composed = NULL;
    if (e->bpe->composes && length > 0) {
        ssize_t size = utf8proc_map((const uint8_t *)text, (ssize_t)length, &composed,
                                    UTF8PROC_STABLE | UTF8PROC_COMPOSE);
        if (size < 0)
            return BT_OUT_OF_MEMORY(err);
        text = (const char *)composed;
        length = (size_t)size;
    }
    bt_status status = encode_around(e, &e->bpe->normalized, encode_words, text, length, err);
    free(composed);
    return status;
}

bt_status bt_bpe_encode(const bt_bpe *bpe, const char *text, size_t length, bt_token_list *ids,
                        bt_error *err)
{
    encoding e = {.bpe = bpe, .ids = ids};
    bt_status status = encode_around(&e, &bpe->raw, encode_normalized, text, length, err);
    free(e.scratch.symbols.items);
    free(e.scratch.queue.items);
    return status;
}

size_t bt_bpe_next_cut(const bt_bpe *bpe, const char *text, size_t length, size_t from)
{
    if (bpe->added_token_spans_cut)
        return length;
    return bt_pre_tokenizer_next_cut(bpe->pre_tokenizer, text, length, from);
}
