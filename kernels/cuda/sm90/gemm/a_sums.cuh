/* The sums of a along k, which multipliers take from the stages while their products run. */
#ifndef BT_KERNELS_CUDA_SM90_GEMM_A_SUMS_CUH
#define BT_KERNELS_CUDA_SM90_GEMM_A_SUMS_CUH

#include "kernels/cuda/sm90/gemm/problem.cuh"

namespace bt::sm90::gemm
{

/* A warp sums 16 rows. A lane takes one vector of every DEPTH-th k. */
template <typename V>
struct ASums {
    using In = typename V::In;
    static constexpr int N = WIDE<In>, DEPTH = WARP * N / 16;

    const bool active; /* in the first column of tiles */
    Floats<N> sums = {};

    BT_DEVICE ASums(const Problem &problem, const Work &work)
        : active(!V::A_K_MAJOR && problem.args.a_sums && work.column == 0)
    {
    }

    BT_DEVICE static uint32_t first_row()
    {
        return threadIdx.x / DEPTH * N;
    }

    BT_DEVICE void add(const Stage &stage)
    {
        if (!active)
            return;
        const In *first = element_at<V>(stage.a, first_row(), threadIdx.x % DEPTH);
        BT_UNROLL
        for (int k = 0; k < V::BLOCK_K; k += DEPTH)
            sums += load<In, N>(first, k * V::BLOCK_K);
    }

    BT_DEVICE void finish(const Problem &problem, const Work &work) const
    {
        if (!active)
            return;
        const bt_gemm_args &args = problem.args;
        int own = threadIdx.x % DEPTH, down = block_rank() * BLOCK_ROWS + first_row() + own;
        int row = work.row + down;
        float total = 0.0f;
        BT_UNROLL
        for (int i = 0; i < N; i++) {
            float sum = warp_sum<DEPTH>(sums[i]);
            total = i == own ? sum : total;
        }
        if (own >= N || row >= args.m)
            return;
        if (work.slot != NO_SLOT)
            problem.slots[work.slot].a_sums[down] = total;
        else
            args.a_sums[row] = total + load_addend<float, 1>(args.a_sums_addend, row)[0];
    }
};

} // namespace bt::sm90::gemm

#endif
