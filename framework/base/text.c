#include "base/text.h"

#include <stdlib.h>
#include <string.h>
#include <utf8proc.h>

enum { BLOCK_BYTES = 4 << 20, CHARACTER_BYTES_MAX = 4, ZERO_RUN_MAX = 64 };

#define UTF8_MARK "\xef\xbb\xbf"

size_t bt_utf8_next(const char *text, size_t length, int32_t *character)
{
    *character = (unsigned char)*text;
    if (*character < 0x80)
        return 1;
    ssize_t used = utf8proc_iterate((const uint8_t *)text,
                                    (ssize_t)BT_MIN(length, CHARACTER_BYTES_MAX), character);
    return used > 0 ? (size_t)used : 0;
}

size_t bt_utf8_previous(const char *text, size_t at)
{
    while (at > 0 && (text[--at] & 0xc0) == 0x80)
        continue;
    return at;
}

bool bt_is_whitespace(int32_t character)
{
    if (character < 0x80)
        return character == ' ' || (character >= '\t' && character <= '\r');
    utf8proc_category_t category = utf8proc_category(character);
    return character == 0x85 ||
           (category >= UTF8PROC_CATEGORY_ZS && category <= UTF8PROC_CATEGORY_ZP);
}

size_t bt_utf8_valid_length(const char *text, size_t length)
{
    size_t at = 0;
    for (size_t used = 1; used && at < length; at += used) {
        uint64_t eight = UINT64_MAX;
        if (length - at >= sizeof eight)
            memcpy(&eight, text + at, sizeof eight);
        bool ascii = !(eight & 0x8080808080808080u);
        used = ascii ? sizeof eight : bt_utf8_next(text + at, length - at, &(int32_t){0});
    }
    return at;
}

bool bt_text_append(bt_text *text, const char *bytes, size_t length)
{
    if (!BT_RESERVE(*text, text->count + length + 1))
        return false;
    if (length)
        memcpy(text->items + text->count, bytes, length);
    text->count += length;
    return true;
}

const char *bt_text_encoding_of(const void *bytes, size_t size)
{
    if (size >= 4 && (!memcmp(bytes, "\xff\xfe\0\0", 4) || !memcmp(bytes, "\0\0\xfe\xff", 4)))
        return "UTF-32";
    if (size >= 2 && (!memcmp(bytes, "\xff\xfe", 2) || !memcmp(bytes, "\xfe\xff", 2)))
        return "UTF-16";
    return NULL;
}

static bt_status read_raw(bt_text_reader *reader, size_t size, bt_error *err)
{
    bt_text *raw = &reader->raw;
    if (!BT_RESERVE(*raw, raw->count + size))
        return BT_OUT_OF_MEMORY(err);
    size_t got;
    BT_TRY(err, bt_stream_read(reader->stream, raw->items + raw->count, size, &got, err));
    raw->count += got;
    return BT_OK;
}

static void drop_raw(bt_text *raw, size_t count)
{
    raw->count -= count;
    memmove(raw->items, raw->items + count, raw->count);
}

bt_status bt_text_open(const char *path, bt_text_reader *reader, bt_error *err)
{
    *reader = (bt_text_reader){.path = path, .line = 1};
    bt_text *raw = &reader->raw;
    BT_TRY(err, bt_stream_open(path, &reader->stream, err));
    BT_TRY(err, read_raw(reader, strlen(UTF8_MARK), err));
    if (raw->count == strlen(UTF8_MARK) && memcmp(raw->items, UTF8_MARK, raw->count) == 0)
        drop_raw(raw, raw->count);
    else
        reader->may_have_mark = true;
    return BT_OK;
}

void bt_text_close(bt_text_reader *reader)
{
    bt_stream_close(reader->stream);
    if (reader->encoding)
        iconv_close(reader->converter);
    free(reader->raw.items);
    *reader = (bt_text_reader){0};
}

static bt_status choose_encoding(bt_text_reader *reader, bt_error *err)
{
    const char *encoding = bt_text_encoding_of(reader->raw.items, reader->raw.count);
    reader->may_have_mark = false;
    if (encoding && (intptr_t)(reader->converter = iconv_open("UTF-8", encoding)) == -1)
        return BT_FAIL(err, BT_FAILED, "cannot read %s as %s: %m", reader->path, encoding);
    reader->encoding = encoding;
    return BT_OK;
}

/* Appends the raw text's valid start as UTF-8, into room that is there. Returns the bytes used. */
static size_t decode(const bt_text_reader *reader, bt_text *text)
{
    const bt_text *raw = &reader->raw;
    if (!reader->encoding) {
        size_t valid = bt_utf8_valid_length(raw->items, raw->count);
        bt_text_append(text, raw->items, valid);
        return valid;
    }
    char *in = raw->items, *out = text->items + text->count;
    size_t left = raw->count, room = text->capacity - text->count;
    iconv(reader->converter, &in, &left, &out, &room);
    text->count = (size_t)(out - text->items);
    return raw->count - left;
}

static void unify_line_ends(bt_text_reader *reader, bt_text *text, size_t from)
{
    char *start = text->items + from, *end = text->items + text->count;
    if (reader->after_return || memchr(start, '\r', end - start)) {
        char *out = start;
        for (const char *in = start; in < end; in++) {
            char byte = *in;
            if (byte != '\n' || !reader->after_return)
                *out++ = byte == '\r' ? '\n' : byte;
            reader->after_return = byte == '\r';
        }
        end = out;
        text->count = end - text->items;
    }
    for (const char *at = start; (at = memchr(at, '\n', end - at)); at++)
        reader->line++;
}

static bt_status refuse_encoding(const bt_text_reader *reader, bt_error *err)
{
    if (reader->encoding)
        return BT_FAIL(err, BT_BAD_INPUT, "%s:%lld: the %s text is damaged; save it as UTF-8",
                       reader->path, (long long)reader->line, reader->encoding);
    return BT_FAIL(err, BT_BAD_INPUT,
                   "%s:%lld: byte 0x%02x is not UTF-8; convert the file, as with "
                   "`iconv -f WINDOWS-1252 -t UTF-8`",
                   reader->path, (long long)reader->line, (unsigned char)*reader->raw.items);
}

/* Text has a stray zero byte now and then. A long run is an archive's padding, or a hole that a
 * broken download or a crash left. */
static bt_status refuse_zeros(const bt_text_reader *reader, const char *text, size_t length,
                              bt_error *err)
{
    static const char zeros[ZERO_RUN_MAX];
    const char *first = memchr(text, 0, length);
    const char *run = first ? memmem(first, text + length - first, zeros, sizeof zeros) : NULL;
    if (!run)
        return BT_OK;
    int64_t line = reader->line;
    for (const char *at = run; at < text + length; at++)
        line -= *at == '\n';
    return BT_FAIL(err, BT_BAD_INPUT,
                   "%s:%lld: %d or more zero bytes in a row are not text; unpack the file if it is "
                   "an archive, fetch it again if it is damaged, or remove them with `tr -d '\\0'`",
                   reader->path, (long long)line, ZERO_RUN_MAX);
}

bt_status bt_text_read(bt_text_reader *reader, bt_text *text, bt_error *err)
{
    size_t carried = reader->raw.count, from = text->count;
    BT_TRY(err, read_raw(reader, BLOCK_BYTES, err));
    reader->ended = reader->raw.count - carried < BLOCK_BYTES;
    if (reader->may_have_mark)
        BT_TRY(err, choose_encoding(reader, err));
    /* Two bytes of UTF-16 become at most three. */
    if (!BT_RESERVE(*text, text->count + reader->raw.count / 2 * 3 + CHARACTER_BYTES_MAX))
        return BT_OUT_OF_MEMORY(err);
    drop_raw(&reader->raw, decode(reader, text));
    unify_line_ends(reader, text, from);
    BT_TRY(err, refuse_zeros(reader, text->items + from, text->count - from, err));
    bool valid = reader->raw.count < (reader->ended ? 1 : CHARACTER_BYTES_MAX);
    return valid ? BT_OK : refuse_encoding(reader, err);
}

bt_status bt_text_read_file(const char *path, size_t limit_mib, bt_text *text, bt_error *err)
{
    bt_text_reader reader;
    bt_status status = bt_text_open(path, &reader, err);
    while (status == BT_OK && !reader.ended) {
        status = bt_text_read(&reader, text, err);
        if (status == BT_OK && text->count > limit_mib << 20)
            status = BT_FAIL(err, BT_BAD_INPUT, "%s passes the limit of %zu MiB", path, limit_mib);
    }
    bt_text_close(&reader);
    return status;
}
