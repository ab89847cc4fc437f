/* A block has a warp's width of channels, and one slice of the rows. */
#include "kernels/cuda/common.cuh"

namespace bt
{
namespace
{

constexpr int DEPTH = 16;

using Sums = float[BT_BATCH_SUMS];

/* Every warp gets the sums over all of them. */
BT_DEVICE void sum_over_warps(Sums &sums)
{
    __shared__ float shares[BT_BATCH_SUMS][DEPTH][WARP];
    for (int sum = 0; sum < BT_BATCH_SUMS; sum++)
        shares[sum][threadIdx.y][threadIdx.x] = sums[sum];
    __syncthreads();
    for (int sum = 0; sum < BT_BATCH_SUMS; sum++) {
        sums[sum] = 0;
        for (int warp = 0; warp < DEPTH; warp++)
            sums[sum] += shares[sum][warp][threadIdx.x];
    }
}

BT_DEVICE int64_t own_channel()
{
    return int64_t{blockIdx.x} * WARP + threadIdx.x;
}

/* Gives `visit` the index of each of this thread's elements. */
template <typename Visit>
BT_DEVICE void each_element(const bt_batch_norm_args &args, Visit visit)
{
    const int64_t rows = bt_batch_norm_slice_rows(&args), first = blockIdx.y * rows;
    const int64_t end = first + rows < args.rows ? first + rows : args.rows;
#pragma unroll 4
    for (int64_t row = first + threadIdx.y; row < end; row += DEPTH)
        visit(row * args.channels + own_channel());
}

template <typename T>
__global__ void sum_slices_kernel(bt_batch_norm_args args, const T *gradient, float *partials)
{
    const T *input = static_cast<const T *>(args.x);
    const int64_t channel = own_channel();
    Sums sums = {};
    if (channel < args.channels) {
        const float origin = input[channel];
        each_element(args, [&](int64_t at) {
            float x = float(input[at]) - origin, dy = gradient ? float(gradient[at]) : 0.0f;
            sums[BT_BATCH_X] += x;
            sums[BT_BATCH_X_X] += x * x;
            sums[BT_BATCH_DY] += dy;
            sums[BT_BATCH_DY_X] += dy * x;
        });
    }
    sum_over_warps(sums);
    for (int sum = 0; sum < BT_BATCH_SUMS && threadIdx.y == 0 && channel < args.channels; sum++)
        partials[(blockIdx.y * BT_BATCH_SUMS + sum) * args.channels + channel] = sums[sum];
}

/* With no dy, it is the forward pass. */
template <typename T>
__global__ void apply_kernel(bt_batch_norm_backward_args all, const float *partials)
{
    const bt_batch_norm_args &args = all.forward;
    const T *x = static_cast<const T *>(args.x), *dy = static_cast<const T *>(all.dy);
    const int64_t channel = own_channel();
    Sums sums = {};
    for (int slice = threadIdx.y; slice < gridDim.y && channel < args.channels; slice += DEPTH)
        for (int sum = 0; sum < BT_BATCH_SUMS; sum++)
            sums[sum] += partials[(slice * BT_BATCH_SUMS + sum) * args.channels + channel];
    sum_over_warps(sums);
    if (channel >= args.channels)
        return;

    const float rows = args.rows, offset = sums[BT_BATCH_X] / rows;
    const float mean = float(x[channel]) + offset;
    const float variance = fmaxf(sums[BT_BATCH_X_X] / rows - offset * offset, 0.0f);
    const float scale = 1 / sqrtf(variance + args.epsilon), factor = scale * args.weight[channel];
    if (!dy) {
        const float bias = args.bias[channel];
        each_element(args, [&](int64_t at) {
            static_cast<T *>(args.y)[at] = (float(x[at]) - mean) * factor + bias;
        });
        return;
    }
    const float d_bias = sums[BT_BATCH_DY],
                d_weight = (sums[BT_BATCH_DY_X] - offset * d_bias) * scale;
    const float level = d_bias / rows, slope = d_weight * scale / rows;
    each_element(args, [&](int64_t at) {
        static_cast<T *>(all.dx)[at] =
            factor * (float(dy[at]) - level - (float(x[at]) - mean) * slope);
    });
    if (blockIdx.y > 0 || threadIdx.y > 0)
        return;
    all.d_weight[channel] = d_weight;
    all.d_bias[channel] = d_bias;
    if (all.mean)
        all.mean[channel] = mean;
    if (all.variance)
        all.variance[channel] = variance * rows / fmaxf(rows - 1, 1);
}

} // namespace
} // namespace bt

using namespace bt;

bt_fault bt_cuda_batch_norm_backward(const bt_batch_norm_backward_args *args,
                                     const bt_launch *launch)
{
    const bt_batch_norm_args &forward = args->forward;
    const dim3 grid(bt_ceil_div(forward.channels, WARP), bt_batch_norm_slices(&forward)),
        block(WARP, DEPTH);
    float *partials = static_cast<float *>(launch->workspace);
    with_real(forward.type, [&](auto t) {
        using T = decltype(t);
        sum_slices_kernel<<<grid, block, 0, stream_of(launch)>>>(
            forward, static_cast<const T *>(args->dy), partials);
        apply_kernel<T><<<grid, block, 0, stream_of(launch)>>>(*args, partials);
    });
    return launch_fault();
}

bt_fault bt_cuda_batch_norm(const bt_batch_norm_args *args, const bt_launch *launch)
{
    bt_batch_norm_backward_args forward_only = {};
    forward_only.forward = *args;
    return bt_cuda_batch_norm_backward(&forward_only, launch);
}
