#include "tokenizer/char_tokenizer.h"

#include <stdlib.h>
#include <string.h>
#include <utf8proc.h>

#include "base/text.h"
#include "tokenizer/merges.h"

enum { FORMAT_VERSION = 1 };

char *bt_char_tokenizer_define(const char *characters, size_t length)
{
    json_t *json = characters ? json_pack("{si ss ss%}", "version", FORMAT_VERSION, "kind", "chars",
                                          "characters", characters, length)
                              : json_pack("{si ss}", "version", FORMAT_VERSION, "kind", "bytes");
    char *definition = json ? json_dumps(json, JSON_INDENT(2)) : NULL;
    json_decref(json);
    return definition;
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
        bt_token_text piece = vocabulary->pieces.items[id];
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
