#include "tokenizer/char_tokenizer.h"

#include <stdlib.h>
#include <string.h>
#include <utf8proc.h>

#include "data/corpus.h"
#include "data/formats.h"
#include "data/text.h"
#include "tokenizer/merges.h"

enum { FORMAT_VERSION = 1, CHARACTERS = 0x110000 };

static bt_status dump(json_t *json, char **definition, bt_error *err)
{
    *definition = json ? json_dumps(json, JSON_INDENT(2)) : NULL;
    json_decref(json);
    return *definition ? BT_OK : BT_OUT_OF_MEMORY(err);
}

bt_status bt_char_tokenizer_define_bytes(char **definition, bt_error *err)
{
    return dump(json_pack("{si ss}", "version", FORMAT_VERSION, "kind", "bytes"), definition, err);
}

/* Under `bytes`, a corpus's ids spell the text that it holds. */
static bt_status mark_characters(bt_corpus *corpus, bool *present, bt_text *text, bt_error *err)
{
    while (!bt_corpus_has_ended(corpus)) {
        BT_TRY(err, bt_corpus_read(corpus, err));
        if (!BT_RESERVE(*text, corpus->block.ids.count))
            return BT_OUT_OF_MEMORY(err);
        BT_EACH(id, corpus->block.ids)
            text->items[text->count++] = (char)*id;
        int32_t character;
        for (size_t at = 0; at < text->count; present[character] = true)
            at += bt_utf8_next(text->items + at, text->count - at, &character);
        text->count = 0;
    }
    return BT_OK;
}

static bt_status read_characters(const char *path, bool *present, bt_text *text, bt_error *err)
{
    bt_file_kind kind;
    BT_TRY(err, bt_file_kind_of(path, BT_BARE_UINT16, &kind, err));
    if (kind == BT_FILE_TOKENS)
        return BT_OK;
    bt_tokenizer *bytes;
    BT_TRY(err, bt_tokenizer_open("bytes", NULL, 0, &bytes, err));
    bt_corpus corpus = bt_corpus_start((bt_documents){&path, 1, .tokenizer = bytes});
    bt_status status = mark_characters(&corpus, present, text, err);
    bt_corpus_close(&corpus);
    bt_tokenizer_destroy(bytes);
    return status;
}

static bt_status define_chars(const char *const *paths, size_t count, bool *present, bt_text *text,
                              char **definition, bt_error *err)
{
    for (size_t i = 0; i < count; i++)
        BT_TRY(err, read_characters(paths[i], present, text, err));
    for (int32_t character = 0; character < CHARACTERS; character++) {
        if (!present[character])
            continue;
        if (!BT_RESERVE(*text, text->count + 4))
            return BT_OUT_OF_MEMORY(err);
        text->count += utf8proc_encode_char(character, (uint8_t *)text->items + text->count);
    }
    if (!text->count)
        return BT_FAIL(err, BT_BAD_INPUT,
                       "the chars tokenizer takes its characters from text, and the data has none; "
                       "give text files, or change data.tokenizer");
    return dump(json_pack("{si ss ss%}", "version", FORMAT_VERSION, "kind", "chars", "characters",
                          text->items, text->count),
                definition, err);
}

bt_status bt_char_tokenizer_define_chars(const char *const *paths, size_t count, char **definition,
                                         bt_error *err)
{
    bool *present = calloc(CHARACTERS, sizeof *present);
    bt_text text = {0};
    bt_status status = present ? define_chars(paths, count, present, &text, definition, err)
                               : BT_OUT_OF_MEMORY(err);
    free(present);
    free(text.items);
    return status;
}

bt_status bt_char_tokenizer_read(const json_t *definition, bt_vocabulary *vocabulary,
                                 bool *of_bytes, bt_error *err)
{
    int version;
    const char *kind, *characters = "";
    size_t length = 0;
    if (json_unpack((json_t *)definition, "{si ss s?s%}", "version", &version, "kind", &kind,
                    "characters", &characters, &length) != 0)
        return BT_FAIL(err, BT_BAD_INPUT, "this is not a tokenizer that BluTrain saved");
    *of_bytes = strcmp(kind, "bytes") == 0;
    if (version != FORMAT_VERSION || (!*of_bytes && strcmp(kind, "chars") != 0))
        return BT_FAIL(err, BT_BAD_INPUT, "version %d of kind '%s' needs a newer BluTrain", version,
                       kind);
    for (int32_t id = 0; *of_bytes && id < 256; id++)
        BT_TRY(err, bt_vocabulary_set(vocabulary, id, &(char){(char)id}, 1, err));
    for (size_t at = 0, used; !*of_bytes && at < length; at += used) {
        used = bt_utf8_next(characters + at, length - at, &(int32_t){0});
        BT_TRY(err, bt_vocabulary_set(vocabulary, (int32_t)vocabulary->pieces.count,
                                      characters + at, used, err));
    }
    return bt_vocabulary_index(vocabulary, err);
}

json_t *bt_char_tokenizer_as_bpe(const bt_vocabulary *vocabulary, bool of_bytes)
{
    json_t *ids = json_object();
    for (int32_t character = 0; of_bytes && character < BT_BYTE_CHARACTERS_END; character++) {
        uint8_t spelt[4];
        if (bt_byte_of_character(character) >= 0)
            json_object_setn_new(ids, (const char *)spelt, utf8proc_encode_char(character, spelt),
                                 json_integer(bt_byte_of_character(character)));
    }
    for (size_t id = 0; !of_bytes && id < vocabulary->pieces.count; id++) {
        bt_spelling piece = vocabulary->pieces.items[id];
        json_object_setn_new(ids, vocabulary->bytes.items + piece.offset, piece.length,
                             json_integer((json_int_t)id));
    }
    json_t *bytes = of_bytes ? json_pack("{ss sb sb sb}", "type", "ByteLevel", "add_prefix_space",
                                         false, "trim_offsets", false, "use_regex", false)
                             : NULL;
    return json_pack("{ss s[] so? so s{ss so s[]}}", "version", "1.0", "added_tokens",
                     "pre_tokenizer", bytes, "decoder",
                     bytes ? json_incref(bytes) : json_pack("{ss}", "type", "Fuse"), "model",
                     "type", "BPE", "vocab", ids, "merges");
}

bt_status bt_char_tokenizer_encode(const bt_vocabulary *vocabulary, bool of_bytes, const char *text,
                                   size_t length, bt_token_list *ids, bt_error *err)
{
    if (!BT_RESERVE(*ids, ids->count + length))
        return BT_OUT_OF_MEMORY(err);
    for (size_t at = 0; of_bytes && at < length; at++)
        ids->items[ids->count++] = (unsigned char)text[at];
    for (size_t at = 0, used; !of_bytes && at < length; at += used) {
        int32_t character;
        used = bt_utf8_next(text + at, length - at, &character);
        int32_t id = bt_vocabulary_find(vocabulary, text + at, used);
        if (id == BT_NO_TOKEN)
            return BT_FAIL(err, BT_BAD_INPUT,
                           "'%.*s' (U+%04X) is not among the tokenizer's %zu characters; use only "
                           "characters of the text that the model was first trained on",
                           (int)used, text + at, (unsigned)character, vocabulary->pieces.count);
        ids->items[ids->count++] = id;
    }
    return BT_OK;
}
