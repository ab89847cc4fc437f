/* fp8: the e4m3 format, whose greatest number is 448, with per-tensor scaling. */
#ifndef BT_KERNELS_QUANTIZE_H
#define BT_KERNELS_QUANTIZE_H

#include "kernels/gemm.h"
#include "kernels/norm.h"

/* *scale = bt_fp8_scale(x's amax, its greatest magnitude), and the copies hold x / *scale, rounded
 * to nearest even. */
typedef struct {
    bt_real type;
    int64_t rows, columns;
    const void *x;
    const float *maximum; /* that magnitude, if the kernel that made x took it; or NULL */
    uint8_t *plain;       /* [rows, columns], or NULL */
    uint8_t *transposed;  /* [columns, rows], or NULL */
    float *scale;
} bt_quantize_args;

/* Makes the transposed copy from the plain one. */
typedef struct {
    int64_t rows, columns;
    const uint8_t *plain;
    uint8_t *transposed;
} bt_transpose_fp8_args;

/* These quantise a kernel's output, `copies.x`, which serves only as scratch memory: a GPU need not
 * write it. The GEMM is in fp8; its output is the one whose amax it takes, and has a plain copy. */
typedef struct {
    bt_gemm_args gemm;
    bt_quantize_args copies;
} bt_gemm_quantize_args;

typedef struct {
    bt_norm_args norm;
    bt_quantize_args copies;
} bt_norm_quantize_args;

enum { BT_FP8_LEAST_EXPONENT = 127 - 60 };

/* The least power of two, from 2^-60 on, that brings `maximum` within 448. So scaling rounds
 * nothing, and a rank with a part of a tensor gets the same numbers unless they are tiny. A
 * maximum that is not finite gives NaN, which then reaches every GEMM. */
BT_INLINE float bt_fp8_scale(float maximum)
{
    const uint32_t bits = bt_float_bits(maximum), exponent = (bits + 0x1fffff) >> 23;
    const uint32_t least = BT_FP8_LEAST_EXPONENT;
    return bt_bits_float(bits >= 0x7f800000     ? 0x7fc00000
                         : exponent < least + 8 ? least << 23
                                                : (exponent - 8) << 23);
}

#endif
