#include "tensor/split.h"

#include <stdlib.h>

#include "base/array.h"

enum { CHUNK = 256 << 10 };

static const bt_launch one_thread = {.workers = 1};

typedef struct {
    uint16_t compute_copy[CHUNK];
    bt_remainder remainder[CHUNK / BT_REMAINDER_BLOCK];
} chunk;

static bt_tensor part_of(const bt_tensor *tensor, int64_t first, int64_t count)
{
    return bt_tensor_view(tensor, first, BT_DIMS({count, BT_ROLE_NONE}));
}

static bt_status move_chunks(const bt_tensor *compute_copy, const bt_tensor *remainder,
                             int64_t first, int64_t count, float *numbers, bool writes, chunk *c,
                             bt_error *err)
{
    for (int64_t done = 0; done < count; done += CHUNK) {
        const bt_split_master_args args = {BT_MIN(CHUNK, count - done), numbers + done,
                                           c->compute_copy, c->remainder};
        const bt_tensor high = part_of(compute_copy, first + done, args.count);
        const bt_tensor low =
            part_of(remainder, bt_remainder_words(first + done), bt_remainder_words(args.count));
        if (writes) {
            bt_cpu_split_master(&args, &one_thread);
            BT_TRY(err, bt_tensor_write(&high, c->compute_copy, err));
            BT_TRY(err, bt_tensor_write(&low, c->remainder, err));
        } else {
            BT_TRY(err, bt_tensor_read(&high, c->compute_copy, err));
            BT_TRY(err, bt_tensor_read(&low, c->remainder, err));
            bt_cpu_join_master(&args, &one_thread);
        }
    }
    return BT_OK;
}

static bt_status move(const bt_tensor *compute_copy, const bt_tensor *remainder, int64_t first,
                      int64_t count, float *numbers, bool writes, bt_error *err)
{
    chunk *c = malloc(sizeof *c);
    if (!c)
        return BT_OUT_OF_MEMORY(err);
    bt_status status = move_chunks(compute_copy, remainder, first, count, numbers, writes, c, err);
    free(c);
    return status;
}

bt_status bt_split_read(const bt_tensor *compute_copy, const bt_tensor *remainder, int64_t first,
                        int64_t count, float *numbers, bt_error *err)
{
    return move(compute_copy, remainder, first, count, numbers, false, err);
}

bt_status bt_split_write(const bt_tensor *compute_copy, const bt_tensor *remainder,
                         const float *numbers, bt_error *err)
{
    return move(compute_copy, remainder, 0, bt_shape_elements(&compute_copy->type.shape),
                (float *)numbers, true, err);
}

bt_status bt_split_assign(const bt_tensor *compute_copy, const bt_tensor *remainder,
                          const bt_tensor *master, bt_error *err)
{
    const bt_device *device = compute_copy->device;
    const bt_split_master_args args = {bt_shape_elements(&master->type.shape), master->data,
                                       compute_copy->data, remainder->data};
    return bt_device_check(device, device->backend->kernels.split_master(&args, &device->launch),
                           err);
}
