#include "kernels/cuda/reduce.cuh"

namespace bt
{
namespace
{

constexpr int SUM_THREADS = 512, SUM_BATCH = 8;

/* Block b leaves its share in total[b]. */
__global__ void sum_kernel(bt_sum_args args)
{
    __shared__ TeamSlots<1> slots;
    constexpr int64_t SPAN = SUM_THREADS * SUM_BATCH;
    float total = 0.0f;
    await_inputs();
    for (int64_t at = blockIdx.x * SPAN + threadIdx.x; at < args.count; at += gridDim.x * SPAN) {
        float batch = 0.0f;
        BT_UNROLL
        for (int i = 0; i < SPAN; i += SUM_THREADS) {
            float x = at + i < args.count ? args.x[at + i] : 0.0f;
            batch = fmaf(x, args.squares ? x : 1.0f, batch);
        }
        total += batch;
    }
    total = team_sum(total, slots);
    if (threadIdx.x == 0)
        args.total[blockIdx.x] =
            total * (args.scale ? *args.scale : 1.0f) + (args.addend ? *args.addend : 0.0f);
}

/* The sum down N columns of rows first, first + step, ..., shared among a block's DEPTH warps.
 * The first warp gets the result. */
template <typename T, int N, int DEPTH>
BT_DEVICE Floats<N> sum_down(const void *x, int64_t column, int64_t width, int64_t stride,
                             int64_t first, int64_t step, int64_t rows)
{
    __shared__ Floats<N> shares[DEPTH][WARP];
    Floats<N> total = {};
    if (column < width) {
#pragma unroll 4
        for (int64_t row = first + threadIdx.y; row < rows; row += step)
            total += load<T, N>(x, row * stride + column);
    }
    shares[threadIdx.y][threadIdx.x] = total;
    __syncthreads();
    if (threadIdx.y == 0) {
        for (int warp = 1; warp < DEPTH; warp++)
            total += shares[warp][threadIdx.x];
    }
    return total;
}

constexpr int PART_DEPTH = 8, FINISH_DEPTH = 32;

template <typename T, int N>
__global__ void column_parts_kernel(bt_column_sum_args args, float *partials)
{
    int64_t column = (int64_t{blockIdx.x} * WARP + threadIdx.x) * N;
    await_inputs();
    Floats<N> total =
        sum_down<T, N, PART_DEPTH>(args.x, column, args.width, args.stride, blockIdx.y * PART_DEPTH,
                                   gridDim.y * PART_DEPTH, args.rows);
    if (threadIdx.y == 0 && column < args.width)
        store<float>(partials, blockIdx.y * args.width + column, total);
}

__global__ void finish_kernel(int parts, int64_t width, PartialSums first, PartialSums second)
{
    await_inputs();
    PartialSums job = blockIdx.y ? second : first;
    int64_t column = int64_t{blockIdx.x} * WARP + threadIdx.x;
    Floats<1> total = sum_down<float, 1, FINISH_DEPTH>(job.partials, column, width, width, 0,
                                                       FINISH_DEPTH, parts);
    if (threadIdx.y == 0 && column < width)
        job.sums[column] = total[0] + load_addend<float, 1>(job.addend, column)[0];
}

} // namespace

bt_fault finish_sums(int parts, int64_t width, PartialSums first, PartialSums second,
                     const bt_launch *launch)
{
    dim3 grid(bt_ceil_div(width, WARP), second.sums ? 2 : 1), block(WARP, FINISH_DEPTH);
    launch_early(finish_kernel, grid, block, 0, launch, parts, width, first, second);
    return launch_fault();
}

} // namespace bt

using namespace bt;

bt_fault bt_cuda_sum(const bt_sum_args *args, const bt_launch *launch)
{
    bt_sum_args last = *args;
    int parts = bt_least(bt_ceil_div(args->count, SUM_THREADS * SUM_BATCH), BT_SUM_PARTS);
    if (parts > 1) {
        float *partials = static_cast<float *>(launch->workspace);
        bt_sum_args first = {args->count, args->squares, args->x, nullptr, nullptr, partials};
        launch_early(sum_kernel, parts, SUM_THREADS, 0, launch, first);
        last = {parts, false, partials, args->scale, args->addend, args->total};
    }
    launch_early(sum_kernel, 1, SUM_THREADS, 0, launch, last);
    return launch_fault();
}

bt_fault bt_cuda_column_sum(const bt_column_sum_args *args, const bt_launch *launch)
{
    int parts = bt_column_sum_parts(args);
    float *partials = static_cast<float *>(launch->workspace);
    auto sum_parts = [&](auto t, auto n) {
        dim3 grid(bt_ceil_div(args->width, WARP * n), parts), block(WARP, PART_DEPTH);
        launch_early(column_parts_kernel<decltype(t), n>, grid, block, 0, launch, *args, partials);
    };
    BT_PASS_FAULT(with_vector(args->type, args->width | args->stride, aligned(args->x), sum_parts));
    return finish_sums(parts, args->width, {partials, args->addend, args->sums}, {}, launch);
}
