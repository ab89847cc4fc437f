/* NVIDIA GPUs, as the module cuda.so. */
#include <cuda_runtime_api.h>
#include <stdio.h>
#include <stdlib.h>

#include "device/backend.h"

enum { OLDEST_CAPABILITY = 80, HOPPER = 90 };

static bt_fault fault_of(cudaError_t result)
{
    return result == cudaSuccess ? NULL : cudaGetErrorString(result);
}

static bt_fault count(int *devices)
{
    cudaError_t result = cudaGetDeviceCount(devices);
    if (result == cudaErrorInsufficientDriver)
        return "the NVIDIA driver is missing, or older than this build's CUDA";
    return fault_of(result);
}

static bt_fault describe(int index, bt_device_info *info)
{
    struct cudaDeviceProp properties;
    bt_fault fault = fault_of(cudaGetDeviceProperties(&properties, index));
    if (fault)
        return fault;
    info->memory_bytes = properties.totalGlobalMem;
    info->capability = 10 * properties.major + properties.minor;
    snprintf(info->name, sizeof info->name, "%s", properties.name);
    char *end = info->uuid + sprintf(info->uuid, "GPU");
    for (int i = 0; i < (int)sizeof properties.uuid.bytes; i++)
        end += sprintf(end, "%s%02x", i == 0 || (i >= 4 && i <= 10 && i % 2 == 0) ? "-" : "",
                       (unsigned char)properties.uuid.bytes[i]);
    return NULL;
}

static bt_fault open_device(int index, bt_launch *launch)
{
    bt_device_info info;
    bt_fault fault = describe(index, &info);
    if (fault)
        return fault;
    if (info.capability < OLDEST_CAPABILITY)
        return "it is older than Ampere (sm_80)";
    launch->hopper = info.capability == HOPPER && !getenv("BT_PORTABLE_KERNELS");

    cudaStream_t stream = NULL;
    cudaError_t result = cudaSetDevice(index);
    if (result == cudaSuccess)
        result = cudaDeviceGetAttribute(&launch->workers, cudaDevAttrMultiProcessorCount, index);
    if (result == cudaSuccess)
        result = cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking);
    launch->stream = stream;
    return result == cudaSuccess ? bt_cuda_library_open(launch) : fault_of(result);
}

static void close_device(bt_launch *launch)
{
    if (launch->library)
        bt_cuda_library_close(launch);
    if (launch->stream)
        cudaStreamDestroy(launch->stream);
}

/* The stream has the highest priority, so that a collective starts as soon as an SM is free. */
static bt_fault stream_open(int index, void **out)
{
    cudaStream_t stream = NULL;
    int lowest, highest;
    cudaError_t result = cudaSetDevice(index);
    if (result == cudaSuccess)
        result = cudaDeviceGetStreamPriorityRange(&lowest, &highest);
    if (result == cudaSuccess)
        result = cudaStreamCreateWithPriority(&stream, cudaStreamNonBlocking, highest);
    *out = stream;
    return fault_of(result);
}

static void stream_close(void *stream)
{
    cudaStreamDestroy(stream);
}

static bt_fault signal_event(void *earlier, void **out)
{
    cudaEvent_t event = *out;
    cudaError_t result =
        event ? cudaSuccess : cudaEventCreateWithFlags(&event, cudaEventDisableTiming);
    *out = event;
    return fault_of(result == cudaSuccess ? cudaEventRecord(event, earlier) : result);
}

static bt_fault await_event(void *later, void *event)
{
    return fault_of(cudaStreamWaitEvent(later, event, 0));
}

static bt_fault pin(void *host, size_t bytes)
{
    bt_fault fault = fault_of(cudaHostRegister(host, bytes, cudaHostRegisterDefault));
    cudaGetLastError(); /* the caller goes on unpinned */
    return fault;
}

static void unpin(void *host)
{
    cudaHostUnregister(host);
}

static void *allocate(size_t bytes)
{
    void *memory;
    if (cudaMalloc(&memory, bytes) == cudaSuccess)
        return memory;
    cudaGetLastError(); /* or the next launch would report it */
    return NULL;
}

static void release(void *memory)
{
    cudaFree(memory);
}

static size_t free_bytes(void)
{
    size_t available = 0, total;
    cudaMemGetInfo(&available, &total);
    return available;
}

static bt_fault lasting_fault(void)
{
    size_t available, total;
    cudaError_t result = cudaMemGetInfo(&available, &total);
    return result == cudaErrorMemoryAllocation ? NULL : fault_of(result);
}

/* CUDA stages pageable memory before it returns, so there is nothing to wait for. */
static bt_fault upload(const bt_launch *launch, void *memory, const void *host, size_t bytes)
{
    return fault_of(cudaMemcpyAsync(memory, host, bytes, cudaMemcpyHostToDevice, launch->stream));
}

/* A copy to pageable memory would wait for the stream too, but would keep other threads out of CUDA
 * meanwhile. */
static bt_fault download(const bt_launch *launch, void *host, const void *memory, size_t bytes)
{
    cudaError_t result = cudaStreamSynchronize(launch->stream);
    if (result == cudaSuccess)
        result = cudaMemcpyAsync(host, memory, bytes, cudaMemcpyDeviceToHost, launch->stream);
    return fault_of(result == cudaSuccess ? cudaStreamSynchronize(launch->stream) : result);
}

static bt_fault clear(const bt_launch *launch, void *memory, size_t bytes)
{
    return fault_of(cudaMemsetAsync(memory, 0, bytes, launch->stream));
}

static bt_fault code_load(const char *path, void **code, void **entry)
{
    cudaLibrary_t library = NULL;
    cudaKernel_t kernel = NULL;
    cudaError_t result = cudaLibraryLoadFromFile(&library, path, NULL, NULL, 0, NULL, NULL, 0);
    if (result == cudaSuccess)
        result = cudaLibraryGetKernel(&kernel, library, "kernel");
    *code = library;
    *entry = kernel;
    return fault_of(result);
}

static void code_free(void *code)
{
    cudaLibraryUnload(code);
}

static bt_fault place_mark(const bt_launch *launch, void **mark)
{
    cudaEvent_t event = NULL;
    cudaError_t result = cudaEventCreate(&event);
    *mark = event;
    return fault_of(result == cudaSuccess ? cudaEventRecord(event, launch->stream) : result);
}

static bt_fault seconds_between(void *earlier, void *later, double *seconds)
{
    float milliseconds = 0;
    cudaError_t result = cudaEventSynchronize(later);
    if (result == cudaSuccess)
        result = cudaEventElapsedTime(&milliseconds, earlier, later);
    *seconds = 1e-3 * milliseconds;
    return fault_of(result);
}

static void mark_free(void *mark)
{
    cudaEventDestroy(mark);
}

/* The capture is thread-local, since NCCL's own threads call CUDA meanwhile. */
static bt_fault capture_begin(const bt_launch *launch)
{
    return fault_of(cudaStreamBeginCapture(launch->stream, cudaStreamCaptureModeThreadLocal));
}

static bt_fault capture_end(const bt_launch *launch, void **capture)
{
    cudaGraph_t graph;
    cudaGraphExec_t executable = NULL;
    cudaError_t result = cudaStreamEndCapture(launch->stream, &graph);
    if (result == cudaSuccess) {
        result = cudaGraphInstantiate(&executable, graph, cudaGraphInstantiateFlagUseNodePriority);
        cudaGraphDestroy(graph);
    }
    *capture = executable;
    return fault_of(result);
}

static bt_fault replay(const bt_launch *launch, void *capture)
{
    return fault_of(cudaGraphLaunch(capture, launch->stream));
}

static void capture_free(void *capture)
{
    cudaGraphExecDestroy(capture);
}

const bt_backend bt_cuda_backend = {
    .size = sizeof(bt_backend),
    .target = BT_TARGET_CUDA,
#define BT_KERNEL(name) .kernels.name = bt_cuda_##name,
#include "kernels/kernels.def"
#undef BT_KERNEL
    .count = count,
    .describe = describe,
    .open = open_device,
    .close = close_device,
    .stream_open = stream_open,
    .stream_close = stream_close,
    .signal = signal_event,
    .await = await_event,
    .pin = pin,
    .unpin = unpin,
    .increment = bt_cuda_increment,
    .allocate = allocate,
    .release = release,
    .free_bytes = free_bytes,
    .lasting_fault = lasting_fault,
    .upload = upload,
    .download = download,
    .clear = clear,
    .code_load = code_load,
    .code_free = code_free,
    .mark = place_mark,
    .seconds_between = seconds_between,
    .mark_free = mark_free,
    .capture_begin = capture_begin,
    .capture_end = capture_end,
    .replay = replay,
    .capture_free = capture_free,
};
