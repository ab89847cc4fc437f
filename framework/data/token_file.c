#include "data/token_file.h"

#include <string.h>

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "ids are read in the host's byte order");

static inline int64_t load(const bt_token_file *file, int64_t position, int width)
{
    uint64_t bits = 0;
    memcpy(&bits, file->ids + position * width, width);
    int spare = 64 - 8 * width;
    uint64_t high = file->is_big_endian ? __builtin_bswap64(bits) : bits << spare;
    return file->is_signed ? (int64_t)high >> spare : (int64_t)(high >> spare);
}

int64_t bt_token_file_at(const bt_token_file *file, int64_t position)
{
    return load(file, position, file->width);
}

static inline int64_t read_with_width(bt_token_file file, int64_t first, int64_t count,
                                      int64_t vocab, int32_t *out, int width)
{
    for (int64_t i = 0; i < count; i++) {
        int64_t id = load(&file, first + i, width);
        if (id < 0 || id >= vocab)
            return i;
        out[i] = (int32_t)id;
    }
    return count;
}

int64_t bt_token_file_read(const bt_token_file *file, int64_t first, int64_t count, int64_t vocab,
                           int32_t *out)
{
    /* A constant width turns each copy into one load. */
    switch (file->width) {
    case 1:
        return read_with_width(*file, first, count, vocab, out, 1);
    case 2:
        return read_with_width(*file, first, count, vocab, out, 2);
    case 4:
        return read_with_width(*file, first, count, vocab, out, 4);
    default:
        return read_with_width(*file, first, count, vocab, out, 8);
    }
}

bt_span bt_token_file_span(const bt_token_file *file, int64_t index)
{
    bt_span span = {file->count, BT_SPAN_BEGINS_DOCUMENT};
    if (index < file->span_count)
        memcpy(&span, file->spans + index * sizeof span, sizeof span);
    return span;
}

bt_status bt_token_file_place(bt_token_file *file, size_t offset, size_t end, bt_error *err)
{
    size_t held = end - offset;
    if (held % file->width || held / file->width != (size_t)file->count)
        return BT_FAIL(err, BT_BAD_INPUT,
                       "its header promises %lld ids of %d bytes, but it holds %zu bytes of them; "
                       "copy or write the file again",
                       (long long)file->count, file->width, held);
    file->ids = held ? file->mapping.bytes + offset : NULL;
    return BT_OK;
}
