/* The safetensors format, for fp32 tensors. */
#ifndef BT_IO_SAFETENSORS_H
#define BT_IO_SAFETENSORS_H

#include <jansson.h>

#include "base/files.h"
#include "io/checkpoint/sink.h"
#include "tensor/tensor.h"

typedef struct {
    char name[192];
    bt_tensor tensor;
    bt_tensor remainder; /* {0}, unless the numbers are split: see tensor/split.h */
} bt_named_tensor;

/* Streams the tensors from their device into a new file, durably. A number that is not finite, and
 * nothing else, is BT_BAD_INPUT: a diverged run must not pass for a good checkpoint. */
bt_status bt_safetensors_write(const char *path, const bt_named_tensor *tensors, size_t count,
                               bt_file_digest *digest, bt_error *err);

typedef struct {
    bt_path path;
    bt_mapping mapping;
    json_t *header;
    size_t data_offset;
} bt_safetensors;

/* The caller closes the file either way. */
bt_status bt_safetensors_open(const char *path, bt_safetensors *file, bt_error *err);
void bt_safetensors_close(bt_safetensors *file); /* accepts {0} */

/* Finds the numbers of the fp32 tensor `name`, which must be `count`. They may be unaligned. */
bt_status bt_safetensors_find(const bt_safetensors *file, const char *name, int64_t count,
                              const void **numbers, bt_error *err);

/* The sizes as a JSON array, or NULL when memory runs out. */
json_t *bt_shape_json(const bt_shape *shape);

#endif
