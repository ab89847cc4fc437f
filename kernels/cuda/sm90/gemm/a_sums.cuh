/* The fused bias gradient: the sums of a along k, which consumers take from the stages while their
 * wgmmas run. */
#ifndef BT_KERNELS_CUDA_SM90_GEMM_A_SUMS_CUH
#define BT_KERNELS_CUDA_SM90_GEMM_A_SUMS_CUH

#include "kernels/cuda/sm90/gemm/problem.cuh"

namespace bt::sm90::gemm
{

/* A warp sums 16 rows, and SHARERS lanes share each of them. When k runs down the stage, a lane's
 * vectors cross N rows; otherwise they lie along one. */
template <typename V>
struct ASums {
    using In = std::conditional_t<V::FP8, bf16, typename V::In>; /* fp8 is never active */
    static constexpr int N = WIDE<In>, ROWS = V::A_K_MAJOR ? 1 : N, SHARERS = WARP * ROWS / 16;
    static constexpr int VECTORS = PANEL_BYTES / 16 / (CONSUMERS * WARPGROUP);

    const bool active; /* in the first column of tiles */
    Floats<ROWS> sums = {};

    BT_DEVICE ASums(const Problem &problem, const Work &work)
        : active(V::SUMS_A && problem.args.a_sums && work.column == 0)
    {
    }

    BT_DEVICE static uint32_t first_row()
    {
        return threadIdx.x / SHARERS * ROWS;
    }

    BT_DEVICE void add(const Stage &stage)
    {
        if (!active)
            return;
        const uint32_t share = threadIdx.x % SHARERS;
        Floats<ROWS> block = {}; /* a short sum first loses fewer digits */
        BT_UNROLL
        for (int i = 0; i < VECTORS; i++) {
            if constexpr (V::A_K_MAJOR)
                block[0] +=
                    load<In, N>(stage.a + swizzled_offset(first_row(), share * VECTORS + i), 0)
                        .sum();
            else
                block += load<In, N>(element_at<V>(stage.a, first_row(), share),
                                     i * SHARERS * V::BLOCK_K);
        }
        sums += block;
    }

    BT_DEVICE void finish(const Problem &problem, const Work &work) const
    {
        if (!active)
            return;
        const bt_gemm_args &args = problem.args;
        int own = threadIdx.x % SHARERS, down = block_rank() * BLOCK_ROWS + first_row() + own;
        int row = work.row + down;
        float total = 0.0f;
        BT_UNROLL
        for (int i = 0; i < ROWS; i++) {
            float sum = warp_sum<SHARERS>(sums[i]);
            total = i == own ? sum : total;
        }
        if (own >= ROWS || row >= args.m)
            return;
        if (work.slot != NO_SLOT)
            problem.slots[work.slot].a_sums[down] = total;
        else
            args.a_sums[row] = total + load_addend<float, 1>(args.a_sums_addend, row)[0];
    }
};

} // namespace bt::sm90::gemm

#endif
