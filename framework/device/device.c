#include "device/device.h"

#include <stdlib.h>

#include "base/units.h"
#include "device/module.h"

bt_status bt_backend_find(bt_target target, const bt_backend **backend, int *devices, bt_error *err)
{
    const void *found = &bt_cpu_backend;
    if (target == BT_TARGET_CUDA)
        BT_TRY(err, bt_module_symbol("cuda", "bt_cuda_backend", &found, err));
    *backend = found;
    if ((*backend)->size != sizeof(bt_backend))
        return BT_FAIL(err, BT_BAD_INPUT, "the cuda back end is from another build: run make");
    bt_fault fault = (*backend)->count(devices);
    return fault ? BT_FAIL(err, BT_BAD_INPUT, "%s", fault) : BT_OK;
}

static bt_status device_init(bt_device *device, int index, int threads, bt_error *err)
{
    const bt_backend *backend = device->backend;
    bt_launch *launch = &device->launch;
    BT_TRY(err, bt_device_check(device, backend->describe(index, &device->info), err));
    BT_TRY(err, bt_device_check(device, backend->open(index, launch), err));
    device->index = index;
    for (int i = 0; backend->stream_open && i < BT_COMM_STREAMS; i++)
        BT_TRY(err,
               bt_device_check(device, backend->stream_open(index, &device->comm_streams[i]), err));
    if (backend->target == BT_TARGET_CPU && threads > 0)
        launch->workers = threads;
    size_t scratch_bytes = bt_scratch_bytes(backend->target, launch->workers);
    BT_TRY(err, bt_device_allocate(device, scratch_bytes, &launch->scratch, err));
    return bt_device_clear(device, launch->scratch, scratch_bytes, err);
}

bt_status bt_device_open(const bt_backend *backend, int index, int threads, bt_device **out,
                         bt_error *err)
{
    *out = NULL;
    bt_device *device = calloc(1, sizeof *device);
    if (!device)
        return BT_OUT_OF_MEMORY(err);
    device->backend = backend;
    device->allocator = (bt_allocator){
        .take_segment = backend->allocate,
        .return_segment = backend->release,
        .exact = getenv("BT_EXACT_MEMORY") != NULL,
    };
    if (device_init(device, index, threads, err) != BT_OK) {
        bt_device_close(device);
        return err->status;
    }
    *out = device;
    return BT_OK;
}

void bt_device_close(bt_device *device)
{
    if (!device)
        return;
    bt_allocator_destroy(&device->allocator);
    for (int i = 0; i < BT_COMM_STREAMS && device->comm_streams[i]; i++)
        device->backend->stream_close(device->comm_streams[i]);
    device->backend->close(&device->launch);
    free(device);
}

bt_status bt_device_allocate(bt_device *device, size_t bytes, void **out, bt_error *err)
{
    *out = bt_allocator_take(&device->allocator, bytes);
    if (*out)
        return BT_OK;
    if (device->backend->lasting_fault)
        BT_TRY(err, bt_device_check(device, device->backend->lasting_fault(), err));
    return BT_FAIL(err, BT_NO_MEMORY,
                   "%s has no room for %s beside the %s in use: lower train.micro_batch, set "
                   "train.recompute, or stop what else runs there",
                   device->info.name, bt_bytes_text((double)bytes).text,
                   bt_bytes_text((double)device->allocator.statistics.reserved).text);
}

void bt_device_free(bt_device *device, void *memory)
{
    bt_allocator_free(&device->allocator, memory);
}

bt_status bt_device_upload(const bt_device *device, void *memory, const void *host, size_t bytes,
                           bt_error *err)
{
    bt_fault fault = device->backend->upload(&device->launch, memory, host, bytes);
    return bt_device_check(device, fault, err);
}

bt_status bt_device_download(const bt_device *device, void *host, const void *memory, size_t bytes,
                             bt_error *err)
{
    bt_fault fault = device->backend->download(&device->launch, host, memory, bytes);
    return bt_device_check(device, fault, err);
}

bt_status bt_device_clear(const bt_device *device, void *memory, size_t bytes, bt_error *err)
{
    return bt_device_check(device, device->backend->clear(&device->launch, memory, bytes), err);
}

bt_status bt_device_check(const bt_device *device, bt_fault fault, bt_error *err)
{
    return fault ? BT_FAIL(err, BT_FAILED, "%s: %s", device->info.name, fault) : BT_OK;
}
