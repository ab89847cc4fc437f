#include "data/text.h"

#include <string.h>
#include <utf8proc.h>

enum { BLOCK_BYTES = 4 << 20, BYTE_ORDER_MARK = 0xfeff };

size_t bt_utf8_next(const char *text, size_t length, int32_t *character)
{
    *character = (unsigned char)*text;
    if (*character < 0x80)
        return 1;
    ssize_t used = utf8proc_iterate((const uint8_t *)text, (ssize_t)BT_MIN(length, 4), character);
    return used > 0 ? (size_t)used : 0;
}

bt_status bt_utf8_check(const char *text, size_t length, bt_error *err)
{
    int32_t character;
    for (size_t at = 0, used; at < length; at += used)
        if (!(used = bt_utf8_next(text + at, length - at, &character)))
            return BT_FAIL(err, BT_BAD_INPUT, "the text is not UTF-8 at byte %zu", at);
    return BT_OK;
}

static size_t utf16_next(const unsigned char *bytes, size_t length, bool big, int32_t *character)
{
    if (length < 2)
        return 0;
    *character = bytes[!big] << 8 | bytes[big];
    if ((*character & 0xf800) != 0xd800)
        return 2;
    int32_t low = length < 4 ? 0 : bytes[2 + !big] << 8 | bytes[2 + big];
    if (*character >= 0xdc00 || (low & 0xfc00) != 0xdc00)
        return 0;
    *character = 0x10000 + ((*character & 0x3ff) << 10 | (low & 0x3ff));
    return 4;
}

static size_t next_character(const bt_text_reader *reader, int32_t *character)
{
    const unsigned char *bytes = reader->file.bytes + reader->position;
    size_t left = reader->file.size - reader->position;
    if (reader->encoding == BT_TEXT_UTF8)
        return bt_utf8_next((const char *)bytes, left, character);
    return utf16_next(bytes, left, reader->encoding == BT_TEXT_UTF16_BIG, character);
}

bt_text_encoding bt_text_encoding_of(const bt_mapping *file)
{
    if (file->size >= 2 && memcmp(file->bytes, "\xff\xfe", 2) == 0)
        return BT_TEXT_UTF16_LITTLE;
    if (file->size >= 2 && memcmp(file->bytes, "\xfe\xff", 2) == 0)
        return BT_TEXT_UTF16_BIG;
    return BT_TEXT_UTF8;
}

bt_status bt_text_open(const char *path, bt_text_reader *reader, bt_error *err)
{
    *reader = (bt_text_reader){.path = path, .line = 1};
    BT_TRY(err, bt_file_map(path, &reader->file, err));
    reader->encoding = bt_text_encoding_of(&reader->file);
    int32_t first = 0;
    size_t used = reader->file.size ? next_character(reader, &first) : 0;
    if (first == BYTE_ORDER_MARK)
        reader->position = used;
    return BT_OK;
}

void bt_text_close(bt_text_reader *reader)
{
    bt_file_unmap(&reader->file);
}

static bt_status refuse_encoding(const bt_text_reader *reader, bt_error *err)
{
    if (reader->encoding != BT_TEXT_UTF8)
        return BT_FAIL(err, BT_BAD_INPUT, "%s:%lld: the UTF-16 text is damaged; save it as UTF-8",
                       reader->path, (long long)reader->line);
    return BT_FAIL(err, BT_BAD_INPUT,
                   "%s:%lld: byte 0x%02x is not UTF-8; convert the file, as with "
                   "`iconv -f WINDOWS-1252 -t UTF-8`",
                   reader->path, (long long)reader->line, reader->file.bytes[reader->position]);
}

bt_status bt_text_read(bt_text_reader *reader, bt_text *text, bt_error *err)
{
    size_t block = BT_MIN(reader->file.size - reader->position, BLOCK_BYTES);
    /* Two bytes of UTF-16 become at most three, and the last character may pass the block. */
    if (!BT_RESERVE(*text, text->count + block / 2 * 3 + 8))
        return BT_OUT_OF_MEMORY(err);
    uint8_t *out = (uint8_t *)text->items + text->count;
    for (size_t end = reader->position + block; reader->position < end;) {
        int32_t character;
        size_t used = next_character(reader, &character);
        if (!used)
            return refuse_encoding(reader, err);
        reader->position += used;
        if (character >= 0x80) {
            out += utf8proc_encode_char(character, out);
        } else if (character != '\r' && character != '\n') {
            *out++ = (uint8_t)character;
        } else if (character == '\r' || !reader->after_return) {
            *out++ = '\n';
            reader->line++;
        }
        reader->after_return = character == '\r';
    }
    text->count = (char *)out - text->items;
    return BT_OK;
}
