#include "io/safetensors.h"

#include <stdlib.h>
#include <string.h>

#include "tensor/split.h"

enum { STAGING_ELEMENTS = 256 << 10, HEADER_BYTES_MAX = 100000000, LENGTH_BYTES = 8 };

typedef struct {
    bt_sink sink;
    float *staging;
    char *header;
} writer;

json_t *bt_shape_json(const bt_shape *shape)
{
    json_t *sizes = json_array();
    for (int i = 0; i < shape->rank; i++) {
        if (json_array_append_new(sizes, json_integer(shape->dims[i].size)) != 0) {
            json_decref(sizes);
            return NULL;
        }
    }
    return sizes;
}

static char *format_header(const bt_named_tensor *tensors, size_t count)
{
    json_t *header = json_pack("{s:{s:s}}", "__metadata__", "format", "pt");
    json_int_t begin = 0;
    int failures = 0;
    for (size_t i = 0; i < count; i++) {
        const bt_type *type = &tensors[i].tensor.type;
        json_int_t end = begin + bt_shape_elements(&type->shape) * (json_int_t)sizeof(float);
        json_t *entry = json_pack("{s:s, s:o, s:[I, I]}", "dtype", "F32", "shape",
                                  bt_shape_json(&type->shape), "data_offsets", begin, end);
        failures += json_object_set_new(header, tensors[i].name, entry) != 0;
        begin = end;
    }
    char *text = failures ? NULL : json_dumps(header, JSON_COMPACT);
    json_decref(header);
    return text;
}

static bool all_finite(const float *numbers, size_t count)
{
    const uint32_t exponent = 0x7f800000;
    uint32_t largest = 0;
#pragma omp simd reduction(max : largest)
    for (size_t i = 0; i < count; i++)
        largest = BT_MAX(largest, bt_float_bits(numbers[i]) & exponent);
    return largest != exponent;
}

static bt_status append_tensor(writer *w, const bt_named_tensor *named, bt_error *err)
{
    int64_t elements = bt_shape_elements(&named->tensor.type.shape);
    for (int64_t first = 0; first < elements; first += STAGING_ELEMENTS) {
        int64_t count = BT_MIN(STAGING_ELEMENTS, elements - first);
        bt_tensor part = bt_tensor_view(&named->tensor, first, BT_DIMS({count, BT_ROLE_NONE}));
        BT_TRY(err, named->remainder.data ? bt_split_read(&named->tensor, &named->remainder, first,
                                                          count, w->staging, err)
                                          : bt_tensor_read_floats(&part, w->staging, err));
        if (!all_finite(w->staging, (size_t)count))
            return BT_FAIL(err, BT_BAD_INPUT, "%s is not finite", named->name);
        BT_TRY(err, bt_sink_append(&w->sink, w->staging, (size_t)count * sizeof *w->staging, err));
    }
    return BT_OK;
}

static bt_status write_file(writer *w, const bt_named_tensor *tensors, size_t count, bt_error *err)
{
    if (!w->staging || !w->header)
        return BT_OUT_OF_MEMORY(err);
    size_t length = strlen(w->header);
    uint64_t padded = (uint64_t)bt_round_up((int64_t)length, LENGTH_BYTES);
    BT_TRY(err, bt_sink_append(&w->sink, &padded, LENGTH_BYTES, err));
    BT_TRY(err, bt_sink_append(&w->sink, w->header, length, err));
    BT_TRY(err, bt_sink_append(&w->sink, "        ", padded - length, err));
    for (size_t i = 0; i < count; i++)
        BT_TRY(err, append_tensor(w, &tensors[i], err));
    return BT_OK;
}

bt_status bt_safetensors_write(const char *path, const bt_named_tensor *tensors, size_t count,
                               bt_file_digest *digest, bt_error *err)
{
    writer w = {
        .staging = malloc(STAGING_ELEMENTS * sizeof *w.staging),
        .header = format_header(tensors, count),
    };
    bt_status status = bt_sink_open(path, &w.sink, err);
    if (status == BT_OK)
        status = write_file(&w, tensors, count, err);
    if (status == BT_OK)
        status = bt_sink_finish(&w.sink, digest, err);
    bt_sink_close(&w.sink);
    free(w.staging);
    free(w.header);
    return status;
}

bt_status bt_safetensors_open(const char *path, bt_safetensors *file, bt_error *err)
{
    *file = (bt_safetensors){.path = bt_path_format("%s", path)};
    BT_TRY(err, bt_file_map(path, &file->mapping, err));
    uint64_t length = UINT64_MAX;
    if (file->mapping.size >= LENGTH_BYTES)
        memcpy(&length, file->mapping.bytes, LENGTH_BYTES);
    errno = 0;
    if (length <= HEADER_BYTES_MAX && LENGTH_BYTES + length <= file->mapping.size)
        file->header = json_loadb((const char *)file->mapping.bytes + LENGTH_BYTES, length,
                                  JSON_REJECT_DUPLICATES, NULL);
    if (!file->header && errno == ENOMEM)
        return BT_OUT_OF_MEMORY(err);
    if (!json_is_object(file->header))
        return BT_FAIL(err, BT_BAD_INPUT, "%s has no safetensors header: copy it again", path);
    file->data_offset = LENGTH_BYTES + length;
    return BT_OK;
}

void bt_safetensors_close(bt_safetensors *file)
{
    json_decref(file->header);
    bt_file_unmap(&file->mapping);
    *file = (bt_safetensors){0};
}

bt_status bt_safetensors_find(const bt_safetensors *file, const char *name, int64_t count,
                              const void **numbers, bt_error *err)
{
    const char *dtype;
    json_int_t begin, end;
    if (json_unpack(json_object_get(file->header, name), "{s:s, s:[I, I]}", "dtype", &dtype,
                    "data_offsets", &begin, &end) != 0 ||
        strcmp(dtype, "F32") != 0 || begin < 0 || end < begin ||
        end - begin != count * (json_int_t)sizeof(float) ||
        (size_t)end > file->mapping.size - file->data_offset)
        return BT_FAIL(err, BT_BAD_INPUT, "%s does not hold %s as the manifest says: copy it again",
                       file->path.text, name);
    *numbers = file->mapping.bytes + file->data_offset + begin;
    return BT_OK;
}
