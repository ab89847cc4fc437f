#include "tokenizer/decoder.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>

#include "tokenizer/definition.h"

static const bt_normalizer metaspace_to_space = {{{BT_NORMALIZE_REPLACE, BT_METASPACE, " "}}, 1};
static const bt_normalizer metaspace_to_nothing = {{{BT_NORMALIZE_REPLACE, BT_METASPACE, ""}}, 1};

static bool has_string(const json_t *part, const char *key, const char *expected)
{
    const char *value = json_string_value(json_object_get(part, key));
    return value && strcmp(value, expected) == 0;
}

bt_status bt_token_decoder_read(const json_t *definition, bt_token_decoder *decoder, bt_error *err)
{
    const char *type = bt_json_type(definition);
    bt_normalizer *replacements = &decoder->replacements;
    bool is_on_names = !decoder->byte_fallback && !decoder->fuses && !decoder->strips;
    json_int_t start = json_integer_value(json_object_get(definition, "start"));
    if (strcmp(type, "Sequence") == 0) {
        const json_t *parts = json_object_get(definition, "decoders");
        for (size_t i = 0; i < json_array_size(parts); i++)
            BT_TRY(err, bt_token_decoder_read(json_array_get(parts, i), decoder, err));
    } else if (strcmp(type, "Replace") == 0 && is_on_names &&
               replacements->count < BT_NORMALIZER_STEPS_MAX) {
        return bt_replace_read(definition, &replacements->steps[replacements->count++], err);
    } else if (strcmp(type, "Metaspace") == 0 && is_on_names && !replacements->count &&
               has_string(definition, "replacement", BT_METASPACE)) {
        *replacements = metaspace_to_space;
        if (!has_string(definition, "prepend_scheme", "never") &&
            !json_is_false(json_object_get(definition, "add_prefix_space")))
            decoder->strips = BT_STRIP_METASPACES;
    } else if (strcmp(type, "ByteFallback") == 0 && !decoder->fuses) {
        decoder->byte_fallback = true;
    } else if (strcmp(type, "Fuse") == 0) {
        decoder->fuses = true;
    } else if (strcmp(type, "Strip") == 0 && decoder->fuses && !decoder->strips &&
               has_string(definition, "content", " ") && start <= 1 &&
               !json_integer_value(json_object_get(definition, "stop"))) {
        decoder->strips = start == 1 ? BT_STRIP_ONE_SPACE : BT_STRIP_NOTHING;
    } else {
        return BT_FAIL(err, BT_BAD_INPUT,
                       "the decoder %s is not supported, in this place or with these settings",
                       type);
    }
    return BT_OK;
}

int bt_byte_of_token(const char *name, size_t length)
{
    if (length != 6 || memcmp(name, "<0x", 3) != 0 || !isxdigit((unsigned char)name[3]) ||
        !isxdigit((unsigned char)name[4]) || name[5] != '>')
        return -1;
    return (int)strtol(name + 3, NULL, 16);
}

bool bt_token_decoder_run(const bt_token_decoder *decoder, bool first, bt_text *token)
{
    /* The reference drops every metaspace of the first token, and not only a leading one. */
    bool drops = first && decoder->strips == BT_STRIP_METASPACES;
    if (!bt_normalize(drops ? &metaspace_to_nothing : &decoder->replacements, false, token))
        return false;
    int byte = decoder->byte_fallback ? bt_byte_of_token(token->items, token->count) : -1;
    if (byte >= 0) {
        token->items[0] = (char)byte;
        token->count = 1;
    }
    if (first && decoder->strips == BT_STRIP_ONE_SPACE && token->count && *token->items == ' ')
        memmove(token->items, token->items + 1, --token->count);
    return true;
}
