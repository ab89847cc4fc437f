/* A warpgroup's two matmuls, resident rows with streamed ones and weights with streamed rows. */
#ifndef BT_KERNELS_CUDA_SM90_ATTENTION_MATMULS_CUH
#define BT_KERNELS_CUDA_SM90_ATTENTION_MATMULS_CUH

#include "kernels/cuda/sm90/attention/registers.cuh"

namespace bt::sm90::attention
{

/* Resident rows that stay in their tile. Holding them in registers instead halves what a GEMM
 * of 64 columns reads from shared memory. */
template <typename T, int WIDTH>
struct InPlace {
    const Tile<T, WIDTH> *tile;

    BT_DEVICE void load(const Tile<T, WIDTH> &rows)
    {
        tile = &rows;
    }

    BT_DEVICE uint64_t slice(int index) const
    {
        return tile->across(index);
    }
};

/* Starts scores = resident * streamed^T, as a batch of its own. */
template <typename Resident, typename T, int WIDTH>
BT_DEVICE void start_scores(Sums<TOKENS> &scores, const Resident &resident,
                            const Tile<T, WIDTH> &streamed)
{
    multiply<T, false, false>(scores, resident.slice(0), streamed.across(0));
#pragma unroll
    for (int i = 1; i < Fragments<T, WIDTH>::SLICES; i++)
        multiply<T, true, false>(scores, resident.slice(i), streamed.across(i));
    wgmma_commit();
}

/* Starts result += weights * streamed. */
template <int WIDTH>
BT_DEVICE void start_mix(Sums<WIDTH> &result, const Fragments<bf16, TOKENS> &weights,
                         const Tile<bf16, WIDTH> &streamed)
{
#pragma unroll
    for (int i = 0; i < weights.SLICES; i++)
        multiply<bf16, true, true>(result, weights.slice(i), streamed.down(i));
}

/* wgmma cannot contract tf32 down a tile, so this one is done on return, by mma.sync. The columns
 * of each panel come out in the order that 16-byte loads give, which StagedPanel undoes. */
template <int WIDTH>
BT_DEVICE void start_mix(Sums<WIDTH> &result, const Fragments<float, TOKENS> &weights,
                         const Tile<float, WIDTH> &streamed)
{
    const auto load = [&](int panel, int row) {
        return *static_cast<const Words<4> *>(__builtin_assume_aligned(
            streamed.piece(panel, thread_column() + row, threadIdx.x % WARP / QUAD), 16));
    };
#pragma unroll
    for (int i = 0; i < weights.SLICES; i++) {
#pragma unroll
        for (int panel = 0; panel < streamed.PANELS; panel++) {
            const Words<4> even = load(panel, 8 * i), odd = load(panel, 8 * i + 1);
#pragma unroll
            for (int n = 0; n < 4; n++)
                Tf32Math::multiply_add(result.value + 16 * panel + 4 * n, weights.slice(i),
                                       {even.word[n], odd.word[n]});
        }
    }
}

} // namespace bt::sm90::attention

#endif
