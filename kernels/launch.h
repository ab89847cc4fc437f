/* What every kernel shares: element types, and the context of a launch.
 *
 * A kernel takes one struct of arguments and behaves alike on every back end. Kernels never
 * allocate or synchronise, so any of them can be captured in a CUDA graph. They compute in fp32
 * and round once on the way out. The same arguments give the same bits: no float atomics, and no
 * sum whose order depends on timing or on the number of CPU threads.
 *
 * Arrays are dense and row-major unless strides are given. Any size of 1 or more is right, and a
 * pointer need only be aligned to its element; aligned ones take the fast paths.
 *
 * An `addend` is a fused residual or, where it is the output itself, a gradient accumulator. It may
 * be NULL. Otherwise it has the type and shape of its output, and is added to the result. */
#ifndef BT_KERNELS_LAUNCH_H
#define BT_KERNELS_LAUNCH_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#ifdef __CUDACC__
#define BT_INLINE static inline __host__ __device__
#else
#define BT_INLINE static inline
#endif

typedef enum { BT_REAL_F32, BT_REAL_BF16 } bt_real;

typedef enum { BT_TARGET_CPU, BT_TARGET_CUDA } bt_target;

typedef struct bt_launch {
    void *stream;    /* a cudaStream_t; unused on the CPU */
    void *workspace; /* 256-byte aligned, uninitialised, as large as bt_*_workspace() asks */
    void *scratch;   /* bt_scratch_bytes(), zeroed once when the device opens, kept for its life */
    void *library;   /* whatever the back end's `open` made */
    int workers;     /* CPU threads, or the multiprocessors that a kernel may occupy */
    bool hopper;     /* sm_90a kernels may run; false forces the portable ones */
    bool shares_sms; /* with a collective, whose SMs a kernel that was launched early would take */
} bt_launch;

/* NULL on success; otherwise the cause, in static storage. */
typedef const char *bt_fault;

BT_INLINE size_t bt_real_bytes(bt_real type)
{
    return type == BT_REAL_F32 ? 4 : 2;
}

BT_INLINE int64_t bt_ceil_div(int64_t count, int64_t unit)
{
    return (count + unit - 1) / unit;
}

BT_INLINE int64_t bt_round_up(int64_t count, int64_t unit)
{
    return bt_ceil_div(count, unit) * unit;
}

BT_INLINE uint32_t bt_float_bits(float x)
{
    uint32_t bits;
    memcpy(&bits, &x, sizeof bits);
    return bits;
}

BT_INLINE float bt_bits_float(uint32_t bits)
{
    float x;
    memcpy(&x, &bits, sizeof x);
    return x;
}

/* Packing buffers of CPU threads; cuBLASLt's workspace and split-K partial sums on a GPU. */
BT_INLINE size_t bt_scratch_bytes(bt_target target, int workers)
{
    return target == BT_TARGET_CPU ? ((size_t)workers + 1) * (4u << 20) : (size_t)64 << 20;
}

#endif
