/* Reductions across warps and across blocks, each in a fixed order. */
#ifndef BT_KERNELS_CUDA_REDUCE_CUH
#define BT_KERNELS_CUDA_REDUCE_CUH

#include "kernels/cuda/vector.cuh"
#include "kernels/workspace.h"

namespace bt
{

/* A team is the threads that share a threadIdx.y: whole warps, or a power of two of one warp's
 * lanes. Its reductions are called by the entire block, and give every thread its team's result.
 * Two in a row need different slots. */
template <int N>
using TeamSlots = Floats<N>[WARP];

template <int N, typename Combine>
BT_DEVICE Floats<N> team_reduce(Floats<N> x, TeamSlots<N> &slots, Combine combine)
{
    BT_UNROLL
    for (unsigned distance = WARP / 2; distance > 0; distance /= 2) {
        BT_UNROLL
        for (int i = 0; i < N; i++) {
            const float other = __shfl_xor_sync(ALL_LANES, x[i], distance);
            x[i] = distance < blockDim.x ? combine(x[i], other) : x[i];
        }
    }
    int warps = blockDim.x / WARP;
    if (warps <= 1)
        return x;
    Floats<N> *team = slots + threadIdx.y * warps;
    if (threadIdx.x % WARP == 0)
        team[threadIdx.x / WARP] = x;
    __syncthreads();
    x = team[0];
    for (int warp = 1; warp < warps; warp++) {
        BT_UNROLL
        for (int i = 0; i < N; i++)
            x[i] = combine(x[i], team[warp][i]);
    }
    return x;
}

template <int N>
BT_DEVICE Floats<N> team_sum(Floats<N> x, TeamSlots<N> &slots)
{
    return team_reduce(x, slots, [](float a, float b) { return a + b; });
}

BT_DEVICE float team_sum(float x, TeamSlots<1> &slots)
{
    return team_sum(Floats<1>{x}, slots)[0];
}

BT_DEVICE float team_max(float x, TeamSlots<1> &slots)
{
    return team_reduce(Floats<1>{x}, slots, [](float a, float b) { return fmaxf(a, b); })[0];
}

/* The threads of a team that shares `items`, one each as far as `most` threads go. */
inline int team_threads(int64_t items, int most)
{
    return bt_least(bt_round_up(items, WARP), most);
}

/* sums = addend + the rows of `partials`. */
struct PartialSums {
    const float *partials, *addend;
    float *sums;
};

/* Finishes sums left as [parts, width], and a second set in the same launch if it has `sums`. */
bt_fault finish_sums(int parts, int64_t width, PartialSums first, PartialSums second,
                     const bt_launch *launch);

} // namespace bt

#endif
