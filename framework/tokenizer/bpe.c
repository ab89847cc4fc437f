#include "tokenizer/bpe.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>

#include "tokenizer/added_tokens.h"
#include "tokenizer/decoder.h"
#include "tokenizer/definition.h"
#include "tokenizer/merges.h"
#include "tokenizer/pre_tokenizer.h"

struct bt_bpe {
    const bt_vocabulary *texts;
    bt_added_tokens raw, normalized; /* looked for before the normalizer, and after it */
    json_t *added_ids;               /* by content */
    bt_normalizer normalizer;
    bt_pre_tokenizer *pre_tokenizer;
    bt_merges *merges;
    bool byte_level, forbids_cuts;

    /* Only without `byte_level`, where a token's name is not its text. */
    bt_token_decoder decoder;
    bt_vocabulary names, first_texts;
};

static bt_status check_model(const json_t *model, bt_error *err)
{
    static const char *const unsupported[] = {"dropout", "continuing_subword_prefix",
                                              "end_of_word_suffix"};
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

/* Could a cut that bt_bpe_next_cut() chooses change what this token matches? */
static bool spans_cut(const bt_bpe *bpe, const bt_added_token *token)
{
    const char *text = token->pattern;
    if (bpe->byte_level)
        return token->lstrip || token->rstrip || token->single_word || strpbrk(text, " \n") ||
               strstr(text, BT_IDEOGRAPHIC_STOP);
    for (const char *at = text; *at; at++)
        if (isalpha((unsigned char)*at) && (!at[1] || at[1] == ' ' || at[1] == *BT_METASPACE))
            return true;
    return token->single_word || (token->lstrip && *text == *BT_METASPACE);
}

static bt_status read_added_token(bt_bpe *bpe, const json_t *entry, size_t token_count,
                                  bt_vocabulary *names, bt_text *pattern, bt_error *err)
{
    const char *content = json_string_value(json_object_get(entry, "content"));
    bt_added_token token = {.id = bt_json_token_id(json_object_get(entry, "id"), token_count),
                            .lstrip = json_is_true(json_object_get(entry, "lstrip")),
                            .rstrip = json_is_true(json_object_get(entry, "rstrip")),
                            .single_word = json_is_true(json_object_get(entry, "single_word"))};
    if (!content || !*content || token.id == BT_NO_TOKEN)
        return BT_FAIL(err, BT_BAD_INPUT, "an added token lacks its content or a valid id");
    bool normalized = json_is_true(json_object_get(entry, "normalized"));
    pattern->count = 0;
    if (!bt_text_append(pattern, content, strlen(content)) ||
        (normalized && !bt_normalize(&bpe->normalizer, false, pattern)) ||
        !bt_text_append(pattern, "", 1) ||
        json_object_set_new(bpe->added_ids, content, json_integer(token.id)) != 0)
        return BT_OUT_OF_MEMORY(err);
    token.pattern = pattern->items;
    token.length = pattern->count - 1;
    if (token.length && !bt_added_tokens_add(normalized ? &bpe->normalized : &bpe->raw, token))
        return BT_OUT_OF_MEMORY(err);
    bpe->forbids_cuts |= spans_cut(bpe, &token);
    if (bpe->byte_level)
        return bt_vocabulary_set(names, token.id, content, strlen(content), err);
    /* A token that the model has too keeps its name there, by which the merges find it. */
    size_t taken;
    bt_vocabulary_text(names, token.id, &taken);
    return taken ? BT_OK : bt_vocabulary_set(names, token.id, token.pattern, token.length, err);
}

static bool decode_name(const bt_bpe *bpe, bool first, const char *name, size_t length,
                        bt_text *text)
{
    text->count = 0;
    return bt_text_append(text, name, length) && bt_token_decoder_run(&bpe->decoder, first, text);
}

/* An added token decodes as its normalized content, whatever the model calls it. */
static bt_status decode_added(const bt_bpe *bpe, const bt_added_tokens *set, bool first,
                              bt_vocabulary *texts, bt_text *text, bt_error *err)
{
    BT_EACH(token, set->tokens) {
        if (!decode_name(bpe, first, token->pattern, token->length, text))
            return BT_OUT_OF_MEMORY(err);
        BT_TRY(err, bt_vocabulary_set(texts, token->id, text->items, text->count, err));
    }
    return BT_OK;
}

static bt_status decode_names(const bt_bpe *bpe, bool first, bt_vocabulary *texts, bt_text *text,
                              bt_error *err)
{
    for (int32_t id = 0; (size_t)id < bpe->names.pieces.count; id++) {
        size_t length;
        const char *name = bt_vocabulary_text(&bpe->names, id, &length);
        if (!decode_name(bpe, first, name, length, text))
            return BT_OUT_OF_MEMORY(err);
        BT_TRY(err, bt_vocabulary_set(texts, id, text->items, text->count, err));
    }
    BT_TRY(err, decode_added(bpe, &bpe->raw, first, texts, text, err));
    return decode_added(bpe, &bpe->normalized, first, texts, text, err);
}

/* Cuts are known to be safe only in the usual pipelines: NFC at most before ByteLevel, or else
 * spaces that become metaspaces once. */
static bool has_usual_pipeline(const bt_bpe *bpe)
{
    bool replaces = false;
    if (!bpe->byte_level && !bt_pre_tokenizer_is_of_spaces(bpe->pre_tokenizer, &replaces))
        return false;
    for (size_t i = 0; i < bpe->normalizer.count; i++) {
        const bt_normalizer_step *step = &bpe->normalizer.steps[i];
        if (step->kind == BT_NORMALIZE_NFC)
            continue;
        if (bpe->byte_level || strcmp(step->content, BT_METASPACE) != 0 ||
            (*step->pattern && strcmp(step->pattern, " ") != 0))
            return false;
        replaces |= step->kind == BT_NORMALIZE_REPLACE;
    }
    return bpe->byte_level || replaces;
}

static bt_status read_parts(bt_bpe *bpe, const json_t *definition, bt_vocabulary *texts,
                            bt_text *scratch, bt_error *err)
{
    const json_t *model = json_object_get(definition, "model");
    BT_TRY(err, check_model(model, err));
    BT_TRY(err,
           bt_normalizer_read(json_object_get(definition, "normalizer"), &bpe->normalizer, err));
    BT_TRY(err, bt_pre_tokenizer_read(json_object_get(definition, "pre_tokenizer"),
                                      &bpe->pre_tokenizer, err));
    bpe->byte_level = bt_pre_tokenizer_is_byte_level(bpe->pre_tokenizer);
    bpe->forbids_cuts = !has_usual_pipeline(bpe);
    if (!bpe->byte_level)
        BT_TRY(err,
               bt_token_decoder_read(json_object_get(definition, "decoder"), &bpe->decoder, err));
    bt_vocabulary *names = bpe->byte_level ? texts : &bpe->names;
    BT_TRY(err, bt_merges_read(model, bpe->byte_level, names, &bpe->merges, err));

    const json_t *added = json_object_get(definition, "added_tokens");
    size_t token_count = names->pieces.count + json_array_size(added);
    for (size_t i = 0; i < json_array_size(added); i++)
        BT_TRY(err,
               read_added_token(bpe, json_array_get(added, i), token_count, names, scratch, err));
    bt_added_tokens_sort(&bpe->raw);
    bt_added_tokens_sort(&bpe->normalized);
    if (bpe->byte_level)
        return BT_OK;
    BT_TRY(err, decode_names(bpe, false, texts, scratch, err));
    return bpe->decoder.strips ? decode_names(bpe, true, &bpe->first_texts, scratch, err) : BT_OK;
}

bt_status bt_bpe_read(const json_t *definition, bt_vocabulary *texts, bt_bpe **out, bt_error *err)
{
    bt_bpe *bpe = *out = calloc(1, sizeof *bpe);
    if (!bpe || !(bpe->added_ids = json_object()))
        return BT_OUT_OF_MEMORY(err);
    bpe->texts = texts;
    bt_text scratch = {0};
    bt_status status = read_parts(bpe, definition, texts, &scratch, err);
    free(scratch.items);
    return status;
}

void bt_bpe_destroy(bt_bpe *bpe)
{
    if (!bpe)
        return;
    bt_added_tokens_clear(&bpe->raw);
    bt_added_tokens_clear(&bpe->normalized);
    json_decref(bpe->added_ids);
    bt_pre_tokenizer_destroy(bpe->pre_tokenizer);
    bt_merges_destroy(bpe->merges);
    bt_vocabulary_clear(&bpe->names);
    bt_vocabulary_clear(&bpe->first_texts);
    free(bpe);
}

int32_t bt_bpe_added_token(const bt_bpe *bpe, const char *name)
{
    const json_t *id = json_object_get(bpe->added_ids, name);
    return id ? (int32_t)json_integer_value(id) : BT_NO_TOKEN;
}

static const char *added_content(const bt_bpe *bpe, int32_t id)
{
    const char *content;
    const json_t *value;
    json_object_foreach(bpe->added_ids, content, value)
        if (json_integer_value(value) == id)
            return content;
    return NULL;
}

bool bt_bpe_is_added(const bt_bpe *bpe, int32_t id)
{
    return added_content(bpe, id) != NULL;
}

int32_t bt_bpe_find(const bt_bpe *bpe, const char *name)
{
    int32_t id = bt_bpe_added_token(bpe, name);
    return id != BT_NO_TOKEN
               ? id
               : bt_vocabulary_find(bpe->byte_level ? bpe->texts : &bpe->names, name, strlen(name));
}

const char *bt_bpe_name(const bt_bpe *bpe, int32_t id, size_t *length)
{
    const char *content = added_content(bpe, id);
    *length = content ? strlen(content) : 0;
    return content ? content
                   : bt_vocabulary_text(bpe->byte_level ? bpe->texts : &bpe->names, id, length);
}

const char *bt_bpe_first_piece(const bt_bpe *bpe, int32_t id, size_t *length)
{
    return bt_vocabulary_text(bpe->decoder.strips ? &bpe->first_texts : bpe->texts, id, length);
}

bool bt_bpe_is_byte_token(const bt_bpe *bpe, int32_t id)
{
    size_t length;
    const char *name = bt_vocabulary_text(&bpe->names, id, &length);
    return bpe->decoder.byte_fallback && bt_byte_of_token(name, length) >= 0;
}

typedef struct {
    const bt_bpe *bpe;
    const char *text;
    bool continues;
    bt_merge_scratch scratch;
    bt_text normalized;
    bt_token_list *ids;
    bt_text_ranges ranges;
    size_t bounds_done; /* of the ranges' starts and ends, those that count tokens by now */
} encoding;

static bt_status encode_word(void *context, const char *word, size_t length, bt_error *err)
{
    encoding *e = context;
    return bt_merges_encode(e->bpe->merges, word, length, &e->scratch, e->ids, err);
}

/* Encodes text that holds no raw added token. */
static bt_status encode_segment(encoding *e, size_t start, size_t end, bt_error *err)
{
    const bt_bpe *bpe = e->bpe;
    bt_text_place place = start ? BT_AFTER_TOKEN : e->continues ? BT_CONTINUING : BT_AT_START;
    const char *text = e->text + start;
    size_t length = end - start, done = 0;
    if (bpe->normalizer.count) {
        e->normalized.count = 0;
        if (!bt_text_append(&e->normalized, text, length) ||
            !bt_normalize(&bpe->normalizer, place == BT_CONTINUING, &e->normalized))
            return BT_OUT_OF_MEMORY(err);
        text = e->normalized.items;
        length = e->normalized.count;
    }
    for (bt_added_match match = {0}; bt_added_tokens_next(&bpe->normalized, text, length, &match);
         done = match.end) {
        BT_TRY(err, bt_pre_tokenizer_split(bpe->pre_tokenizer, text + done, match.start - done,
                                           place, encode_word, e, err));
        if (!BT_PUSH(*e->ids, match.id))
            return BT_OUT_OF_MEMORY(err);
        place = BT_AFTER_TOKEN;
    }
    return bt_pre_tokenizer_split(bpe->pre_tokenizer, text + done, length - done, place,
                                  encode_word, e, err);
}

/* The next start or end of a range, if it lies before `limit`. */
static size_t *next_bound(const encoding *e, size_t limit)
{
    if (e->bounds_done == 2 * e->ranges.count)
        return NULL;
    bt_text_range *range = &e->ranges.items[e->bounds_done / 2];
    size_t *bound = e->bounds_done % 2 ? &range->end : &range->start;
    return *bound < limit ? bound : NULL;
}

static size_t text_length(const encoding *e, size_t index)
{
    return e->bpe->texts->pieces.items[e->ids->items[index]].length;
}

/* The normalizer moves offsets, so a bound within a segment is placed by decoded length: the
 * segment is encoded up to the bound, and those tokens' texts are as long as the texts of the
 * segment's own tokens before it. */
static bt_status encode_with_bounds(encoding *e, size_t start, size_t end, bt_error *err)
{
    size_t index = e->ids->count, passed = 0;
    if (start == end)
        return BT_OK;
    BT_TRY(err, encode_segment(e, start, end, err));
    for (size_t *bound, count = e->ids->count; (bound = next_bound(e, end)); e->bounds_done++) {
        size_t before = 0;
        if (*bound > start)
            BT_TRY(err, encode_segment(e, start, *bound, err));
        for (; e->ids->count > count; e->ids->count--)
            before += text_length(e, e->ids->count - 1);
        while (index < count && passed + text_length(e, index) <= before)
            passed += text_length(e, index++);
        *bound = index + (e->bounds_done % 2 && passed < before && index < count);
    }
    return BT_OK;
}

static bt_status encode_all(encoding *e, size_t length, bt_error *err)
{
    size_t done = 0, *bound;
    for (bt_added_match match = {0}; bt_added_tokens_next(&e->bpe->raw, e->text, length, &match);
         done = match.end) {
        BT_TRY(err, encode_with_bounds(e, done, match.start, err));
        for (; (bound = next_bound(e, match.end)); e->bounds_done++)
            *bound = e->ids->count + (e->bounds_done % 2 && *bound > match.start);
        if (!BT_PUSH(*e->ids, match.id))
            return BT_OUT_OF_MEMORY(err);
    }
    BT_TRY(err, encode_with_bounds(e, done, length, err));
    for (; (bound = next_bound(e, SIZE_MAX)); e->bounds_done++)
        *bound = e->ids->count;
    return BT_OK;
}

bt_status bt_bpe_encode(const bt_bpe *bpe, const char *text, size_t length, bool continues,
                        bt_text_ranges *ranges, bt_token_list *ids, bt_error *err)
{
    encoding e = {bpe, text, continues, .ids = ids,
                  .ranges = ranges ? *ranges : (bt_text_ranges){0}};
    bt_status status = encode_all(&e, length, err);
    free(e.scratch.symbols.items);
    free(e.scratch.queue.items);
    free(e.normalized.items);
    return status;
}

size_t bt_bpe_next_cut(const bt_bpe *bpe, const char *text, size_t length, size_t from)
{
    if (bpe->forbids_cuts)
        return length;
    if (bpe->byte_level)
        return bt_pre_tokenizer_next_cut(bpe->pre_tokenizer, text, length, from);
    for (size_t at = from + 1; at < length; at++)
        if (text[at] == ' ' && isalpha((unsigned char)text[at - 1]) &&
            !bt_merges_join_metaspace(bpe->merges, text[at - 1]))
            return at;
    return length;
}
