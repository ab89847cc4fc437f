/* How a warpgroup feeds one stage to the tensor cores. There are three ways, with one interface:
 * `start` begins a block's wgmmas, and `finish` waits for the last and leaves them in `sums`. */
#ifndef BT_KERNELS_CUDA_SM90_GEMM_MMA_CUH
#define BT_KERNELS_CUDA_SM90_GEMM_MMA_CUH

#include "kernels/cuda/sm90/gemm/problem.cuh"
#include "kernels/cuda/sm90/gemm/wgmma.cuh"

namespace bt::sm90::gemm
{

constexpr int STEPS = ROW_BYTES / STEP_BYTES;

template <typename V, bool K_MAJOR>
BT_DEVICE uint64_t operand(const void *panel, int step)
{
    constexpr int STEP_ROWS = STEP_BYTES / sizeof(typename V::In);
    uint64_t first = tile_descriptor(shared_address(panel), K_MAJOR ? 16 : V::BLOCK_K * ROW_BYTES);
    return advance_descriptor(first, step * (K_MAJOR ? STEP_BYTES : STEP_ROWS * ROW_BYTES));
}

/* The row, of its group's 64, that a lane's upper or lower sums belong to. Where lanes fetch `a`
 * with k running down, the rows are permuted so that their loads do not meet in a bank. */
template <typename V>
BT_DEVICE uint32_t own_row(int lower)
{
    uint32_t warp = threadIdx.x % WARPGROUP / WARP, quad = threadIdx.x % WARP / 4;
    if constexpr (V::TF32 && !V::A_K_MAJOR)
        return warp / 2 * 32 + quad / 4 * 16 + warp % 2 * 8 + lower * 4 + quad % 4;
    return warp * 16 + lower * 8 + quad;
}

template <typename V>
BT_DEVICE Fragment load_fragment(const unsigned char *a, int step)
{
    Fragment fragment;
    BT_UNROLL
    for (int i = 0; i < 4; i++) {
        uint32_t row = own_row<V>(i % 2), k = i / 2 * 4 + threadIdx.x % 4;
        if constexpr (V::A_K_MAJOR)
            fragment[i] = load<float, 1>(a + swizzled_offset(row, 2 * step + i / 2), k % 4)[0];
        else
            fragment[i] = element_at<V>(a, row, k)[step * 8 * V::BLOCK_K];
    }
    return fragment;
}

/* The tensor cores read both operands from shared memory. */
template <typename V>
struct DirectMma {
    float sums[V::COLUMNS / 2] = {};

    BT_DEVICE void start(const unsigned char *a, const Stage &stage, bool add)
    {
        wgmma_fence();
        BT_UNROLL
        for (int step = 0; step < STEPS; step++)
            wgmma<V>(sums, operand<V, V::A_K_MAJOR>(a, step),
                     operand<V, V::B_K_MAJOR>(stage.b, step), add || step > 0);
        wgmma_commit();
    }

    BT_DEVICE void finish()
    {
        wgmma_wait<0>();
        pin_registers(sums);
    }
};

/* A tf32 `a` with k running down comes through registers. While one group refills them, the other
 * has the tensor cores. */
template <typename V>
struct RegisterMma : DirectMma<V> {
    BT_DEVICE void start(const unsigned char *a, const Stage &stage, bool add)
    {
        Fragment fragments[STEPS];
        wgmma_wait<0>();
        BT_UNROLL
        for (int step = 0; step < STEPS; step++)
            fragments[step] = load_fragment<V>(a, step);
        wgmma_fence();
        BT_UNROLL
        for (int step = 0; step < STEPS; step++)
            wgmma(this->sums, fragments[step], operand<V, true>(stage.b, step), add || step > 0);
        wgmma_commit();
    }
};

/* 3xTF32: fp32's accuracy from three tf32 products of the operands' high and low parts. The tensor
 * cores round their sums towards zero. So they sum only one block, the small terms first, and the
 * ordinary adders take it from there. */
template <typename V>
struct Tf32x3Mma {
    float sums[V::COLUMNS / 2] = {}, block_sums[V::COLUMNS / 2] = {};

    BT_DEVICE void start(const unsigned char *a, const Stage &stage, bool add)
    {
        Fragment high[STEPS], low[STEPS];
        wgmma_wait<0>();
        pin_registers(block_sums);
        BT_UNROLL
        for (int step = 0; step < STEPS; step++)
            high[step] = load_fragment<V>(a, step);
        BT_UNROLL
        for (int i = 0; i < V::COLUMNS / 2; i++)
            sums[i] = add ? sums[i] + block_sums[i] : 0.0f;
        BT_UNROLL
        for (int i = 0; i < STEPS * 4; i++)
            low[i / 4][i % 4] = split_off_low(high[i / 4][i % 4]);

        wgmma_fence();
        BT_UNROLL
        for (int step = 0; step < STEPS; step++) {
            wgmma(block_sums, low[step], operand<V, true>(stage.b[0], step), step > 0);
            wgmma(block_sums, high[step], operand<V, true>(stage.b[1], step), true);
        }
        BT_UNROLL
        for (int step = 0; step < STEPS; step++)
            wgmma(block_sums, high[step], operand<V, true>(stage.b[0], step), true);
        wgmma_commit();
    }

    BT_DEVICE void finish()
    {
        wgmma_wait<0>();
        pin_registers(block_sums);
        BT_UNROLL
        for (int i = 0; i < V::COLUMNS / 2; i++) {
            sums[i] += block_sums[i];
            block_sums[i] = 0.0f; /* frees its register until the next tile */
        }
    }
};

template <typename V>
using Mma =
    std::conditional_t<V::TF32X3, Tf32x3Mma<V>,
                       std::conditional_t<V::TF32 && !V::A_K_MAJOR, RegisterMma<V>, DirectMma<V>>>;

} // namespace bt::sm90::gemm

#endif
