/* Typed memory on a device. */
#ifndef BT_TENSOR_TENSOR_H
#define BT_TENSOR_TENSOR_H

#include "device/device.h"
#include "tensor/type.h"

typedef struct {
    bt_type type;
    bt_device *device;
    void *data;
} bt_tensor;

/* Zeroed. The caller releases it. */
bt_status bt_tensor_create(bt_device *device, bt_type type, bt_tensor *out, bt_error *err);
void bt_tensor_release(bt_tensor *tensor); /* accepts {0} */

/* A tensor of `shape` within another, from its element `first`. It owns nothing. */
bt_tensor bt_tensor_view(const bt_tensor *whole, int64_t first, bt_shape shape);

/* Copy all of the tensor's bytes from or to the host. */
bt_status bt_tensor_write(const bt_tensor *tensor, const void *host, bt_error *err);
bt_status bt_tensor_read(const bt_tensor *tensor, void *host, bt_error *err);

/* The same for a real tensor of any dtype, converting from or to fp32. Writing overwrites
 * `numbers`. */
bt_status bt_tensor_write_floats(const bt_tensor *tensor, float *numbers, bt_error *err);
bt_status bt_tensor_read_floats(const bt_tensor *tensor, float *numbers, bt_error *err);

/* Fills it from N(mean, std^2). Each element depends only on `key` and its index, counted from
 * `first`. */
bt_status bt_tensor_fill(const bt_tensor *tensor, double mean, double std, uint64_t key,
                         int64_t first, bt_error *err);

/* Copies between real tensors of one size, rounding to the target's dtype. */
bt_status bt_tensor_convert(const bt_tensor *target, const bt_tensor *source, bt_error *err);

/* Queues the addition of a checksum of a real tensor's bits to `sum`, an I64 on its device. */
bt_status bt_tensor_checksum(const bt_tensor *tensor, const bt_tensor *sum, bt_error *err);

/* The kernels' name for a real dtype. */
static inline bt_real bt_real_of(bt_dtype dtype)
{
    return dtype == BT_BF16 ? BT_REAL_BF16 : BT_REAL_F32;
}

static inline bt_element bt_element_of(bt_dtype dtype)
{
    _Static_assert((int)BT_BOOL == (int)BT_ELEMENT_BOOL, "the two lists are in one order");
    return (bt_element)dtype;
}

#endif
