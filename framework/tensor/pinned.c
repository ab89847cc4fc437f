#include "tensor/pinned.h"

#include <string.h>

#include "base/activity.h"
#include "base/units.h"

enum { STRIPE_BYTES = 32 << 20 };

static bt_device host = {&bt_cpu_backend, .info.name = "the host", .launch.workers = 1};

/* The planner's mock GPU cannot pin, and its allocations cost nothing. */
static const bt_backend *owner_of(const bt_device *device)
{
    return device->backend->pin ? &bt_cpu_backend : device->backend;
}

/* Faulting the pages in takes longer than pinning them, and the driver would use one thread. */
static void clear_in_parallel(char *memory, size_t bytes)
{
#pragma omp parallel for num_threads(bt_cpu_cores()) schedule(dynamic)
    for (size_t first = 0; first < bytes; first += STRIPE_BYTES)
        memset(memory + first, 0, BT_MIN(STRIPE_BYTES, bytes - first));
}

bt_status bt_pinned_create(bt_device *device, bt_type type, bt_tensor *out, bt_error *err)
{
    if (device->backend->target == BT_TARGET_CPU)
        return bt_tensor_create(device, type, out, err);
    /* Whole pages, since two pinned ranges cannot share one. */
    const size_t bytes = (size_t)bt_round_up((int64_t)bt_type_bytes(&type), 2 << 20);
    *out = (bt_tensor){type, &host, owner_of(device)->allocate(bytes)};
    if (!out->data)
        return BT_OUT_OF_MEMORY(err);
    if (!device->backend->pin)
        return BT_OK;
    bt_activity_note("pinning host memory");
    clear_in_parallel(out->data, bytes);
    const bt_fault fault = device->backend->pin(out->data, bytes);
    if (!fault)
        return BT_OK;
    bt_cpu_backend.release(out->data);
    out->data = NULL;
    return BT_FAIL(err, BT_NO_MEMORY,
                   "%s cannot pin %s of the host's memory (%s): raise resources.memory, or turn "
                   "optimizer.offload off",
                   device->info.name, bt_bytes_text((double)bytes).text, fault);
}

void bt_pinned_release(const bt_device *device, bt_tensor *tensor)
{
    if (tensor->data && tensor->device == &host) {
        if (device->backend->unpin)
            device->backend->unpin(tensor->data);
        owner_of(device)->release(tensor->data);
        tensor->data = NULL;
    }
    bt_tensor_release(tensor);
}
