#include "tensor/tensor.h"

#include "base/array.h"

enum { STRIPE = 1 << 20, RUN = 4096 }; /* elements */

bt_status bt_tensor_create(bt_device *device, bt_type type, bt_tensor *out, bt_error *err)
{
    *out = (bt_tensor){.type = type, .device = device};
    size_t bytes = bt_type_bytes(&type);
    BT_TRY(err, bt_device_allocate(device, bytes, &out->data, err));
    return bt_device_clear(device, out->data, bytes, err);
}

void bt_tensor_release(bt_tensor *tensor)
{
    if (tensor->data)
        bt_device_free(tensor->device, tensor->data);
    *tensor = (bt_tensor){0};
}

bt_tensor bt_tensor_view(const bt_tensor *whole, int64_t first, bt_shape shape)
{
    char *data = (char *)whole->data + (size_t)first * bt_dtype_bytes(whole->type.dtype);
    return (bt_tensor){{whole->type.dtype, shape}, whole->device, data};
}

bt_status bt_tensor_write(const bt_tensor *tensor, const void *host, bt_error *err)
{
    return bt_device_upload(tensor->device, tensor->data, host, bt_type_bytes(&tensor->type), err);
}

bt_status bt_tensor_read(const bt_tensor *tensor, void *host, bt_error *err)
{
    return bt_device_download(tensor->device, host, tensor->data, bt_type_bytes(&tensor->type),
                              err);
}

/* Each thread's stripe of a large bf16 tensor is narrowed into its own start, and uploaded from
 * there. */
static bt_status write_in_stripes(const bt_tensor *tensor, float *numbers, int64_t count,
                                  bt_error *err)
{
#pragma omp parallel for
    for (int64_t first = 0; first < count; first += STRIPE) {
        for (int64_t done = 0; done < STRIPE && first + done < count; done += RUN) {
            uint16_t narrow[RUN];
            const bt_scale_args cast = {BT_REAL_F32,
                                        BT_REAL_BF16,
                                        BT_MIN(RUN, count - first - done),
                                        numbers + first + done,
                                        .factor = 1,
                                        .y = narrow};
            bt_cpu_scale(&cast, &(bt_launch){.workers = 1});
            memcpy((uint16_t *)(numbers + first) + done, narrow,
                   (size_t)cast.count * sizeof *narrow);
        }
    }
    for (int64_t first = 0; first < count; first += STRIPE) {
        const bt_tensor stripe =
            bt_tensor_view(tensor, first, BT_DIMS({BT_MIN(STRIPE, count - first), BT_ROLE_NONE}));
        BT_TRY(err, bt_tensor_write(&stripe, numbers + first, err));
    }
    return BT_OK;
}

/* Both convert in place, in the direction that reads each element before it is overwritten. */
bt_status bt_tensor_write_floats(const bt_tensor *tensor, float *numbers, bt_error *err)
{
    int64_t count = tensor->type.dtype == BT_F32 ? 0 : bt_shape_elements(&tensor->type.shape);
    if (tensor->type.dtype == BT_BF16 && count > STRIPE)
        return write_in_stripes(tensor, numbers, count, err);
    for (int64_t i = 0; i < count; i++) {
        uint16_t narrow;
        bt_store_real(&narrow, tensor->type.dtype == BT_F16 ? BT_ELEMENT_F16 : BT_ELEMENT_BF16, 0,
                      numbers[i]);
        memcpy((char *)numbers + i * sizeof narrow, &narrow, sizeof narrow);
    }
    return bt_tensor_write(tensor, numbers, err);
}

bt_status bt_tensor_read_floats(const bt_tensor *tensor, float *numbers, bt_error *err)
{
    BT_TRY(err, bt_tensor_read(tensor, numbers, err));
    for (int64_t i = tensor->type.dtype == BT_F32 ? 0 : bt_shape_elements(&tensor->type.shape);
         i-- > 0;) {
        uint16_t narrow;
        memcpy(&narrow, (char *)numbers + i * sizeof narrow, sizeof narrow);
        numbers[i] = bt_load_real(
            &narrow, tensor->type.dtype == BT_F16 ? BT_ELEMENT_F16 : BT_ELEMENT_BF16, 0);
    }
    return BT_OK;
}

bt_status bt_tensor_fill(const bt_tensor *tensor, double mean, double std, uint64_t key,
                         int64_t first, bt_error *err)
{
    const bt_device *device = tensor->device;
    bt_fill_args args = {
        .type = bt_real_of(tensor->type.dtype),
        .count = bt_shape_elements(&tensor->type.shape),
        .mean = (float)mean,
        .std = (float)std,
        .key = key,
        .first = first,
        .y = tensor->data,
    };
    return bt_device_check(device, device->backend->kernels.fill(&args, &device->launch), err);
}

bt_status bt_tensor_convert(const bt_tensor *target, const bt_tensor *source, bt_error *err)
{
    const bt_device *device = target->device;
    bt_scale_args args = {
        .x_type = bt_real_of(source->type.dtype),
        .y_type = bt_real_of(target->type.dtype),
        .count = bt_shape_elements(&target->type.shape),
        .x = source->data,
        .factor = 1,
        .y = target->data,
    };
    return bt_device_check(device, device->backend->kernels.scale(&args, &device->launch), err);
}

bt_status bt_tensor_checksum(const bt_tensor *tensor, const bt_tensor *sum, bt_error *err)
{
    const bt_device *device = sum->device;
    bt_checksum_args args = {bt_real_of(tensor->type.dtype), bt_shape_elements(&tensor->type.shape),
                             tensor->data, sum->data};
    return bt_device_check(device, device->backend->kernels.checksum(&args, &device->launch), err);
}
