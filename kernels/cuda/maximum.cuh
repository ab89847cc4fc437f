/* A tensor's amax (its greatest magnitude) for fp8 scaling, taken by the warps that pass over it.
 * Magnitudes are compared as integers: no order changes the result, and NaN wins. */
#ifndef BT_KERNELS_CUDA_MAXIMUM_CUH
#define BT_KERNELS_CUDA_MAXIMUM_CUH

#include "kernels/cuda/gemm.cuh"
#include "kernels/cuda/vector.cuh"

namespace bt
{

/* What one thread has seen. */
template <typename T>
struct Magnitude {
    uint32_t bits = 0; /* of a float, or of two bf16, whose signs do not count */

    template <int N>
    BT_DEVICE void see(const Packed<T, N> &x)
    {
        BT_UNROLL
        for (auto word : x.words) {
            if constexpr (Packed<T, N>::PAIRS)
                asm("{ .reg .b32 size; abs.bf16x2 size, %1; max.NaN.bf16x2 %0, %0, size; }"
                    : "+r"(bits)
                    : "r"(word));
            else
                bits = max(bits, __float_as_uint(word) & 0x7fffffff);
        }
    }

    BT_DEVICE uint32_t of_warp() const
    {
        uint32_t own =
            std::is_same_v<T, float> ? bits : max(bits & 0x7fff0000, bits << 16 & 0x7fff0000);
        return __reduce_max_sync(ALL_LANES, own);
    }
};

/* For launches of too many warps to count their arrivals: `maximum` starts as zero, and is whole
 * when the kernel ends. Few warps raise it, so the others spare the atomic. */
BT_DEVICE void raise_amax(float *maximum, uint32_t of_warp)
{
    uint32_t *bits = reinterpret_cast<uint32_t *>(maximum);
    if (threadIdx.x % WARP == 0 && of_warp > __ldca(bits))
        atomicMax(bits, of_warp);
}

/* One thread reports for each of the launch's `contributors`. The last clears the reduction
 * again. */
BT_DEVICE void contribute_amax(AmaxReduction *amax, uint32_t contributors, uint32_t magnitude,
                               float *maximum)
{
    atomicMax(&amax->greatest, magnitude);
    __threadfence();
    if (atomicInc(&amax->arrivals, contributors - 1) == contributors - 1) {
        __threadfence();
        *maximum = __uint_as_float(atomicExch(&amax->greatest, 0));
    }
}

/* The same for all blocks of a launch. Every thread of them calls it. */
template <typename T>
BT_DEVICE void contribute_block(const Magnitude<T> &magnitude, AmaxReduction *amax, float *maximum)
{
    __shared__ uint32_t of_warps[WARP];
    const uint32_t thread = threadIdx.y * blockDim.x + threadIdx.x, own = magnitude.of_warp();
    if (thread % WARP == 0)
        of_warps[thread / WARP] = own;
    __syncthreads();
    if (thread >= WARP)
        return;
    const bool exists = thread * WARP < blockDim.x * blockDim.y;
    const uint32_t greatest = __reduce_max_sync(ALL_LANES, exists ? of_warps[thread] : 0);
    if (thread == 0)
        contribute_amax(amax, gridDim.x, greatest, maximum);
}

} // namespace bt

#endif
