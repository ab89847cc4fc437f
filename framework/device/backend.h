/* A device back end: what the CPU and CUDA each provide. Work is queued in order on a launch's
 * stream. */
#ifndef BT_DEVICE_BACKEND_H
#define BT_DEVICE_BACKEND_H

#include "kernels/kernels.h"

typedef struct {
    char name[256];
    size_t memory_bytes;
    int capability; /* of a GPU: 90 for sm_90 */
    char uuid[48];  /* of a GPU, as nvidia-smi prints it; a MIG slice has its own */
} bt_device_info;

typedef struct {
    size_t size; /* of this struct, which tells a module left over from another build */
    bt_target target;
    bt_kernels kernels;

    bt_fault (*count)(int *devices);
    bt_fault (*describe)(int index, bt_device_info *info);
    bt_fault (*open)(int index, bt_launch *launch);
    void (*close)(bt_launch *launch); /* accepts a half-opened launch */

    /* Opens another stream of an open device, for the calling thread. The functions from here to
     * `increment` are NULL on the CPU. */
    bt_fault (*stream_open)(int index, void **stream);
    void (*stream_close)(void *stream);
    /* Events: `signal` records one on the stream `earlier`, and `await` makes the stream `later`
     * wait for it. */
    bt_fault (*signal)(void *earlier, void **event); /* makes the event if it is NULL */
    bt_fault (*await)(void *later, void *event);
    /* Page-locks host memory, so that copies to it run at full speed. */
    bt_fault (*pin)(void *host, size_t bytes);
    void (*unpin)(void *host);
    /* Adds one to a counter in pinned memory when the stream gets there. It can be captured. */
    bt_fault (*increment)(const bt_launch *launch, volatile uint64_t *counter);

    void *(*allocate)(size_t bytes); /* 256-byte aligned, or NULL */
    void (*release)(void *memory);
    size_t (*free_bytes)(void);
    /* The sticky error, if any, that now fails every call of this process. NULL on the CPU. */
    bt_fault (*lasting_fault)(void);

    /* Once these return, the host's memory is free to reuse, or ready to read. */
    bt_fault (*upload)(const bt_launch *launch, void *memory, const void *host, size_t bytes);
    bt_fault (*download)(const bt_launch *launch, void *host, const void *memory, size_t bytes);
    bt_fault (*clear)(const bt_launch *launch, void *memory, size_t bytes);

    /* Loads a generated kernel: a shared object, or PTX. NULL on the planner's mock device. */
    bt_fault (*code_load)(const char *path, void **code, void **entry);
    void (*code_free)(void *code);

    /* A mark is a timing event on the stream. seconds_between waits for the later one. */
    bt_fault (*mark)(const bt_launch *launch, void **mark);
    bt_fault (*seconds_between)(void *earlier, void *later, double *seconds);
    void (*mark_free)(void *mark); /* or an event */

    /* CUDA graphs: captures what is queued between begin and end, to replay in one launch. NULL on
     * the CPU. */
    bt_fault (*capture_begin)(const bt_launch *launch);
    bt_fault (*capture_end)(const bt_launch *launch, void **capture);
    bt_fault (*replay)(const bt_launch *launch, void *capture);
    void (*capture_free)(void *capture);
} bt_backend;

extern const bt_backend bt_cpu_backend;

/* The cores that this process may run on. */
int bt_cpu_cores(void);

#endif
