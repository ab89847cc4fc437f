/* An open CPU or GPU: its kernels, its stream and its memory. */
#ifndef BT_DEVICE_DEVICE_H
#define BT_DEVICE_DEVICE_H

#include "base/error.h"
#include "device/allocator.h"
#include "device/backend.h"

enum { BT_COMM_STREAMS = 4 };

struct bt_call;

typedef struct {
    const bt_backend *backend;
    bt_device_info info;
    int index;
    bt_launch launch;
    void *comm_streams[BT_COMM_STREAMS]; /* for collectives that overlap compute; NULL on the CPU */
    bt_allocator allocator;
    /* The planner and the emulator set this, to run a program's nodes in their own way. `step` is
     * the op's `run`, `before` or `after`. */
    struct {
        bt_fault (*run)(void *context, const struct bt_call *call,
                        bt_fault (*step)(const struct bt_call *));
        void *context;
    } interceptor;
} bt_device;

/* The back end for `target` and its number of devices, or why there is none. */
bt_status bt_backend_find(bt_target target, const bt_backend **backend, int *devices,
                          bt_error *err);

/* `threads` limits a CPU; 0 takes every core. With BT_EXACT_MEMORY set, each tensor and each value
 * of a program gets memory of its own, so that ASan and compute-sanitizer see overruns. */
bt_status bt_device_open(const bt_backend *backend, int index, int threads, bt_device **out,
                         bt_error *err);
void bt_device_close(bt_device *device); /* frees all its memory; accepts NULL */

bt_status bt_device_allocate(bt_device *device, size_t bytes, void **out, bt_error *err);
void bt_device_free(bt_device *device, void *memory); /* accepts NULL */

bt_status bt_device_upload(const bt_device *device, void *memory, const void *host, size_t bytes,
                           bt_error *err);
bt_status bt_device_download(const bt_device *device, void *host, const void *memory, size_t bytes,
                             bt_error *err);
bt_status bt_device_clear(const bt_device *device, void *memory, size_t bytes, bt_error *err);

/* Runs a small GEMM and checks every element: proof that this build's kernels run there. */
bt_status bt_device_self_test(bt_device *device, bt_error *err);

/* Turns what a kernel or the back end returned into an error that names the device. */
bt_status bt_device_check(const bt_device *device, bt_fault fault, bt_error *err);

#endif
