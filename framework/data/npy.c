#include "data/npy.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/array.h"

enum { VERSION_AT = 6, LENGTH_AT = 8, HEADER_TEXT_MAX = 10000 };

static bt_status refuse_header(bt_error *err)
{
    return BT_FAIL(err, BT_BAD_INPUT, "its .npy header is damaged; write the file again");
}

/* The header is a Python dict. Returns where the key's value starts, or "". */
static const char *value_of(const char *header, const char *key)
{
    const char *found = strstr(header, key);
    const char *colon = found ? strchr(found, ':') : NULL;
    return colon ? colon + 1 + strspn(colon + 1, " ") : "";
}

static bt_status parse_type(const char *type, bt_token_file *file, bt_error *err)
{
    char order[2], kind[2], width[2], quote[2];
    if (sscanf(type, "%*1['\"]%1[<>|=]%1[iu]%1[1248]%1['\"]", order, kind, width, quote) != 4)
        return BT_FAIL(err, BT_BAD_INPUT,
                       "it holds %.*s, and token ids are integers; save them with "
                       "numpy.save(path, ids.astype('uint32'))",
                       *type == '[' ? 7 : (int)strcspn(type, ",}"),
                       *type == '[' ? "records" : type);
    file->is_big_endian = *order == '>';
    file->is_signed = *kind == 'i';
    file->width = *width - '0';
    return BT_OK;
}

static bt_status parse_shape(const char *shape, bool by_columns, int64_t *count, bt_error *err)
{
    if (*shape++ != '(')
        return refuse_header(err);
    int long_dims = 0;
    for (*count = 1; *(shape += strspn(shape, " ,L")) != ')';) {
        char *end;
        long long size = strtoll(shape, &end, 10);
        if (end == shape || size < 0 || __builtin_mul_overflow(*count, size, count))
            return refuse_header(err);
        long_dims += size > 1;
        shape = end;
    }
    if (by_columns && long_dims > 1)
        return BT_FAIL(err, BT_BAD_INPUT,
                       "it is stored by columns; save it with numpy.save(path, ids.ravel())");
    return BT_OK;
}

/* Describes the array whose header starts at *offset, and moves that to its first element. */
static bt_status parse_header(const bt_mapping *mapping, size_t *offset, bt_token_file *array,
                              bt_error *err)
{
    const unsigned char *bytes = mapping->bytes + *offset;
    size_t size = mapping->size - *offset;
    if (size < LENGTH_AT + 4 || bytes[VERSION_AT] < 1 || bytes[VERSION_AT] > 3)
        return refuse_header(err);
    uint32_t text_length = 0;
    size_t length_bytes = bytes[VERSION_AT] == 1 ? 2 : 4, text_at = LENGTH_AT + length_bytes;
    memcpy(&text_length, bytes + LENGTH_AT, length_bytes);
    if (text_length > HEADER_TEXT_MAX || text_at + text_length > size)
        return refuse_header(err);
    char header[HEADER_TEXT_MAX + 1];
    *(char *)mempcpy(header, bytes + text_at, text_length) = '\0';
    *offset += text_at + text_length;

    const char *type = value_of(header, "descr"), *order = value_of(header, "fortran_order");
    if (!*type || !*order)
        return refuse_header(err);
    BT_TRY(err, parse_type(type, array, err));
    return parse_shape(value_of(header, "shape"), *order == 'T', &array->count, err);
}

static bt_status parse_spans(bt_token_file *file, size_t offset, bt_error *err)
{
    bt_token_file table = {.mapping = file->mapping};
    BT_TRY(err, parse_header(&file->mapping, &offset, &table, err));
    BT_TRY(err, bt_token_file_place(&table, offset, file->mapping.size, err));
    if (table.width != sizeof(int64_t) || table.is_big_endian || table.count % 2 ||
        table.count < 2 || bt_token_file_at(&table, 0) != BT_SPANS_VERSION)
        return BT_FAIL(err, BT_BAD_INPUT,
                       "its second array is not a table of spans in version %d; save one array a "
                       "file, or upgrade if a newer BluTrain wrote it",
                       BT_SPANS_VERSION);
    file->spans = table.ids + sizeof(bt_span);
    file->span_count = table.count / 2 - 1;
    return BT_OK;
}

bt_status bt_npy_parse(bt_token_file *file, bt_error *err)
{
    size_t offset = 0, size = file->mapping.size, magic_length = strlen(BT_NPY_MAGIC);
    BT_TRY(err, parse_header(&file->mapping, &offset, file, err));
    size_t end = offset + BT_MIN((size_t)file->count, size) * file->width;
    bool has_spans = end + magic_length <= size &&
                     memcmp(file->mapping.bytes + end, BT_NPY_MAGIC, magic_length) == 0;
    BT_TRY(err, bt_token_file_place(file, offset, has_spans ? end : size, err));
    return has_spans ? parse_spans(file, end, err) : BT_OK;
}

/* The second space is how we know our own files: NumPy writes one, and reads any number. */
#define OWN_HEADER_END "),  }"

bool bt_npy_is_own(const bt_mapping *file)
{
    return file->size >= BT_NPY_HEADER_BYTES &&
           memcmp(file->bytes, BT_NPY_MAGIC, strlen(BT_NPY_MAGIC)) == 0 &&
           memmem(file->bytes, BT_NPY_HEADER_BYTES, OWN_HEADER_END, strlen(OWN_HEADER_END));
}

void bt_npy_format_header(char header[BT_NPY_HEADER_BYTES], int width, int64_t rows, int columns)
{
    int used = snprintf(
        header, BT_NPY_HEADER_BYTES,
        "%s\x01%c%c%c{'descr': '<u%d', 'fortran_order': False, 'shape': (%lld,%.0d" OWN_HEADER_END,
        BT_NPY_MAGIC, 0, BT_NPY_HEADER_BYTES - LENGTH_AT - 2, 0, width, (long long)rows, columns);
    memset(header + used, ' ', BT_NPY_HEADER_BYTES - used);
    header[BT_NPY_HEADER_BYTES - 1] = '\n';
}
