/* Quantisation in a GEMM's epilogue. A tensor's scale follows from its amax, which is known only
 * when the GEMM ends. So the epilogue scales each block of a row by that block's amax, and a second
 * kernel brings the codes to the tensor's scale while it transposes them. All scales are powers of
 * two, so that changes only exponents, except in numbers that become subnormal. */
#ifndef BT_KERNELS_CUDA_BLOCK_SCALES_CUH
#define BT_KERNELS_CUDA_BLOCK_SCALES_CUH

#include <cuda_fp8.h>

#include "kernels/cuda/vector.cuh"

namespace bt
{

/* Two pairs of bf16, each product rounded once. */
BT_DEVICE uint32_t multiply_bf16(uint32_t a, uint32_t b)
{
    asm("mul.rn.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    return a;
}

struct BlockScales {
    uint8_t *exponents; /* [blocks of a row, rows], as a float has them */
    int rows;
    int columns; /* of a block */
};

/* The scale of what a warp has seen. */
struct BlockScale {
    uint32_t exponent;

    /* As bt_fp8_scale. An amax that is not finite spoils the tensor's scale, whatever this is. */
    BT_DEVICE explicit BlockScale(uint32_t amax_bits)
        : exponent(max((amax_bits + 0x1fffff) >> 23, BT_FP8_LEAST_EXPONENT + 8u) - 8)
    {
    }

    /* Of four bf16. */
    BT_DEVICE uint32_t codes_of(const uint32_t *words) const
    {
        const uint32_t factors = (254 - exponent) * 0x00800080;
        const auto pair = [&](int i) -> uint32_t {
            return __nv_cvt_float2_to_fp8x2(unpack_bf16(multiply_bf16(words[i], factors)),
                                            __NV_SATFINITE, __NV_E4M3);
        };
        return pair(0) | pair(1) << 16;
    }
};

/* The second kernel. `plain` holds the epilogue's codes, and `maximum` their amax. */
bt_fault unify_scales(const bt_quantize_args &args, BlockScales scales, const bt_launch *launch);

} // namespace bt

#endif
