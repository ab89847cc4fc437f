/* GEMM with fp32 accumulation and a fused epilogue. */
#ifndef BT_KERNELS_GEMM_H
#define BT_KERNELS_GEMM_H

#include "kernels/launch.h"
#include "kernels/pointwise.h"

/* Element (i, p) of an operand, with p along the contracted k, is data[i * stride + p] when
 * `k_major` and data[p * stride + i] otherwise. A layer's forward GEMM has both operands
 * k-major, its input gradient only `a`, and its weight gradient neither. */
typedef struct {
    const void *data;
    int64_t stride;
    bool k_major;
} bt_gemm_operand;

typedef enum {
    BT_EPILOGUE_STORE,    /* out = r */
    BT_EPILOGUE_ACTIVATE, /* out = r, and activated = function(out as stored) */
    BT_EPILOGUE_GRADIENT, /* out = the gradient of `function` at `saved`, with r as its dy */
} bt_epilogue;

/* r[i, j] = sum over p of a(i, p) * b(j, p), + bias[j] + addend[i, j], for i < m and j < n.
 *
 * Only BT_EPILOGUE_STORE takes an addend, a wider out_stride, or an out_type other than `type`
 * (then fp32). With a gated activation, `activated` is [m, n / 2], and a gradient's `saved` and
 * `out` are [m, 2 * n]. `out` may be `saved`. A GPU may round the biased result to out_type before
 * it meets the addend or a gradient. */
typedef struct {
    bt_real type, out_type;
    bool tf32; /* fp32 operands may be rounded to tf32 */
    int64_t m, n, k;
    bt_gemm_operand a, b;
    const float *bias; /* [n], or NULL */
    const void *addend;
    void *out;
    int64_t out_stride; /* also the addend's */

    bt_epilogue epilogue;
    bt_activate function;
    void *activated;
    const void *saved;

    /* a_sums[i] = sum over p of a(i, p), + a_sums_addend[i]: the bias gradient that goes with a
     * weight gradient. NULL, or [m] when `a` is not k-major. */
    float *a_sums;
    const float *a_sums_addend;

    /* With scales, the operands are k-major copies from bt_quantize_args, and `type` is that of
     * all else. A GPU keeps only about 14 bits in its accumulators. */
    const float *a_scale, *b_scale;
    /* NULL, or receives the amax (greatest magnitude) of `activated` or in a gradient's `out`. */
    float *maximum;

    /* LoRA's term, as more columns of k in a bf16 GEMM on a GPU: r also gets the sum over p < rank
     * of low_a(i, p) * low_b(j, p). Each is laid out as its main operand is, and `a` is k-major. */
    int64_t rank; /* or 0 */
    bt_gemm_operand low_a, low_b;

    float limit; /* of clamped SwiGLU */

    /* For a gated GEMM and the gradient GEMM that is its `out`'s only reader, both or neither. A
     * GPU may then store the activation's slopes by gate and by up in place of those two, which
     * leaves the gradient's epilogue only a multiplication. */
    bool may_save_slopes;
} bt_gemm_args;

/* The two GEMMs of a linear layer's backward pass, over whole matrices and with the same dy as `a`.
 * Only the weight's has an addend, and neither has anything else. With few inputs, a GPU reads dy
 * once. */
typedef struct {
    bt_gemm_args of_weight, of_input;
} bt_gemm_gradients_args;

enum { BT_GEMM_GRADIENTS_MAX_INPUTS = 64 };

BT_INLINE bool bt_gemm_is_fp8(const bt_gemm_args *args)
{
    return args->a_scale != NULL;
}

BT_INLINE size_t bt_gemm_operand_bytes(const bt_gemm_args *args)
{
    return bt_gemm_is_fp8(args) ? 1 : bt_real_bytes(args->type);
}

/* Workspace functions are plain C and test pointers only against NULL, so that a step can be
 * planned with no device. */
size_t bt_gemm_workspace(const bt_gemm_args *args, bt_target target);

#endif
