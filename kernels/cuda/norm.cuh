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

/* The forward pass's weight and bias for N columns. */
template <int N>
struct NormColumns {
    Floats<N> weight, bias;

    BT_DEVICE NormColumns(const bt_norm_args &args, int64_t column)
        : weight(load<float, N>(args.weight, column)),
          bias(load_addend<float, N>(args.bias, column))
    {
        BT_UNROLL
        for (int i = 0; i < N; i++)
            weight[i] += args.weight_offset;
    }

    BT_DEVICE Floats<N> apply(Floats<N> x, float mean, float scale) const
    {
        BT_UNROLL
        for (int i = 0; i < N; i++)
            x[i] = fmaf((x[i] - mean) * scale, weight[i], bias[i]);
        return x;
    }
};

/* Also takes the amax of y, which may be NULL. */
bt_fault norm_with_amax(const bt_norm_args &args, float *maximum, const bt_launch *launch);

} // namespace bt

#endif
