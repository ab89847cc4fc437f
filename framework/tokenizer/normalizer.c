#include "tokenizer/normalizer.h"

#include <stdlib.h>
#include <string.h>
#include <utf8proc.h>

#include "tokenizer/definition.h"

static bool copy_string(const json_t *value, char *out)
{
    if (!json_is_string(value) || json_string_length(value) > BT_NORMALIZER_STRING_MAX)
        return false;
    memcpy(out, json_string_value(value), json_string_length(value) + 1);
    return true;
}

bt_status bt_replace_read(const json_t *definition, bt_normalizer_step *step, bt_error *err)
{
    step->kind = BT_NORMALIZE_REPLACE;
    const json_t *pattern = json_object_get(json_object_get(definition, "pattern"), "String");
    if (copy_string(pattern, step->pattern) && *step->pattern &&
        copy_string(json_object_get(definition, "content"), step->content))
        return BT_OK;
    return BT_FAIL(err, BT_BAD_INPUT,
                   "a Replace of a Regex, or of more than %d bytes, is not supported",
                   BT_NORMALIZER_STRING_MAX);
}

bt_status bt_normalizer_read(const json_t *definition, bt_normalizer *normalizer, bt_error *err)
{
    const char *type = bt_json_type(definition);
    if (!json_is_object(definition) || strcmp(type, "Sequence") == 0) {
        const json_t *parts = json_object_get(definition, "normalizers");
        for (size_t i = 0; i < json_array_size(parts); i++)
            BT_TRY(err, bt_normalizer_read(json_array_get(parts, i), normalizer, err));
        return BT_OK;
    }
    if (normalizer->count == BT_NORMALIZER_STEPS_MAX)
        return BT_FAIL(err, BT_BAD_INPUT, "the normalizer passes the limit of %d steps",
                       BT_NORMALIZER_STEPS_MAX);
    bt_normalizer_step *step = &normalizer->steps[normalizer->count++];
    if (strcmp(type, "Replace") == 0)
        return bt_replace_read(definition, step, err);
    step->kind = strcmp(type, "NFC") == 0 ? BT_NORMALIZE_NFC : BT_NORMALIZE_PREPEND;
    if (step->kind == BT_NORMALIZE_NFC ||
        (strcmp(type, "Prepend") == 0 &&
         copy_string(json_object_get(definition, "prepend"), step->content)))
        return BT_OK;
    return BT_FAIL(err, BT_BAD_INPUT, "the normalizer %s is not supported", type);
}

static bool compose(bt_text *text)
{
    size_t ascii = 0;
    while (ascii < text->count && (unsigned char)text->items[ascii] < 0x80)
        ascii++;
    if (ascii == text->count)
        return true;
    uint8_t *composed;
    ssize_t size = utf8proc_map((const uint8_t *)text->items, (ssize_t)text->count, &composed,
                                UTF8PROC_STABLE | UTF8PROC_COMPOSE);
    if (size < 0)
        return false;
    free(text->items);
    *text = (bt_text){(char *)composed, (size_t)size, (size_t)size};
    return true;
}

static bool prepend(const char *content, bt_text *text)
{
    size_t length = strlen(content);
    if (!BT_RESERVE(*text, text->count + length))
        return false;
    memmove(text->items + length, text->items, text->count);
    memcpy(text->items, content, length);
    text->count += length;
    return true;
}

static bool replace(const bt_normalizer_step *step, bt_text *text)
{
    size_t pattern_length = strlen(step->pattern), content_length = strlen(step->content);
    const char *at = text->items, *end = at + text->count;
    bt_text out = {0};
    bool ok = BT_RESERVE(out, 2 * text->count);
    for (const char *found;
         ok && (found = memmem(at, (size_t)(end - at), step->pattern, pattern_length));
         at = found + pattern_length)
        ok = bt_text_append(&out, at, (size_t)(found - at)) &&
             bt_text_append(&out, step->content, content_length);
    ok = ok && bt_text_append(&out, at, (size_t)(end - at));
    free(text->items);
    *text = out;
    return ok;
}

bool bt_normalize(const bt_normalizer *normalizer, bool continues, bt_text *text)
{
    bool ok = true;
    for (size_t i = 0; ok && text->count && i < normalizer->count; i++) {
        const bt_normalizer_step *step = &normalizer->steps[i];
        if (step->kind == BT_NORMALIZE_NFC)
            ok = compose(text);
        else if (step->kind == BT_NORMALIZE_REPLACE)
            ok = replace(step, text);
        else if (!continues)
            ok = prepend(step->content, text);
    }
    return ok;
}
