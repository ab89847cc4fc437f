#include "planner/mock_device.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define BT_KERNEL(name)                                                                            \
    static bt_fault skip_##name(const bt_##name##_args *args, const bt_launch *launch)             \
    {                                                                                              \
        (void)args, (void)launch;                                                                  \
        return NULL;                                                                               \
    }
#include "kernels/kernels.def"
#undef BT_KERNEL

static bt_fault describe(int index, bt_device_info *info)
{
    (void)index;
    snprintf(info->name, sizeof info->name, "the planner's device");
    return NULL;
}

static bt_fault open_stream(int index, void **stream)
{
    (void)index;
    return (*stream = calloc(1, sizeof(double))) ? NULL : "out of memory";
}

/* An event is a time too. */
static bt_fault signal_event(void *earlier, void **event)
{
    const bt_fault fault = *event ? NULL : open_stream(0, event);
    if (!fault)
        *(double *)*event = *(double *)earlier;
    return fault;
}

static bt_fault await_event(void *later, void *event)
{
    *(double *)later = fmax(*(double *)later, event ? *(double *)event : 0);
    return NULL;
}

static bt_fault open_device(int index, bt_launch *launch)
{
    enum { H100_SMS = 132 };
    launch->workers = H100_SMS;
    return open_stream(index, &launch->stream);
}

static bt_fault open_cpu(int index, bt_launch *launch)
{
    launch->workers = 1;
    return open_stream(index, &launch->stream);
}

static void close_device(bt_launch *launch)
{
    free(launch->stream);
}

/* The allocator tells segments apart by their addresses. */
static void *allocate(size_t bytes)
{
    static _Atomic uintptr_t next = 1 << 20;
    const uintptr_t size = (uintptr_t)bt_round_up((int64_t)bytes, 256);
    /* NOLINTNEXTLINE(performance-no-int-to-ptr): nothing is ever read there. */
    return (void *)((next += size) - size);
}

static void release(void *memory)
{
    (void)memory;
}

static bt_fault skip_upload(const bt_launch *launch, void *memory, const void *host, size_t bytes)
{
    (void)launch, (void)memory, (void)host, (void)bytes;
    return NULL;
}

static bt_fault download_zeros(const bt_launch *launch, void *host, const void *memory,
                               size_t bytes)
{
    (void)launch, (void)memory;
    memset(host, 0, bytes);
    return NULL;
}

static bt_fault skip_clear(const bt_launch *launch, void *memory, size_t bytes)
{
    return skip_upload(launch, memory, NULL, bytes);
}

bt_backend bt_mock_backend(bt_target target)
{
    return (bt_backend){
        .target = target,
#define BT_KERNEL(name) .kernels.name = skip_##name,
#include "kernels/kernels.def"
#undef BT_KERNEL
        .describe = describe,
        .open = target == BT_TARGET_CUDA ? open_device : open_cpu,
        .stream_open = target == BT_TARGET_CUDA ? open_stream : NULL,
        .stream_close = free,
        .signal = signal_event,
        .await = await_event,
        .mark_free = free,
        .close = close_device,
        .allocate = allocate,
        .release = release,
        .upload = skip_upload,
        .download = download_zeros,
        .clear = skip_clear,
    };
}
