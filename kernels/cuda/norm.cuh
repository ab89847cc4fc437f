/* In both passes of a norm, a team of threads takes a row and keeps it in registers, so that it is
 * read once. What is too wide for them is read again from the cache. */
#ifndef BT_KERNELS_CUDA_NORM_CUH
#define BT_KERNELS_CUDA_NORM_CUH

#include "kernels/cuda/reduce.cuh"

namespace bt
{

/* As many teams as fit in `threads`, or one. A thread holds `held` of a row's vectors, as far as
 * `widest` threads go. */
inline dim3 block_of_teams(int64_t vectors, int held, int widest, int threads)
{
    const int64_t wanted = bt_ceil_div(vectors, held);
    int team = team_threads(wanted, widest);
    while (team > 4 && team <= WARP && team / 2 >= wanted)
        team /= 2;
    return dim3(team, max(threads / team, 1));
}

/* The last rows go first: the GEMM before has just left them in the cache, and the GEMM
 * after starts with the first. Teams past the end get a negative row. */
BT_DEVICE int64_t first_row(int64_t rows)
{
    return rows - 1 - (int64_t{blockIdx.x} * blockDim.y + threadIdx.y);
}

/* Of a thread's i-th vector. */
template <int N>
BT_DEVICE uint32_t column_of(int i)
{
    return (i * blockDim.x + threadIdx.x) * N;
}

} // namespace bt

#endif
