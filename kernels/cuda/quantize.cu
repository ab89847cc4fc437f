#include "kernels/cuda/maximum.cuh"
#include "kernels/cuda/quantize.cuh"
#include "kernels/workspace.h"

namespace bt
{
namespace
{

constexpr int THREADS = 256, BATCH = 8;

template <typename T, int N>
__global__ __launch_bounds__(THREADS) void maximum_kernel(const void *x, int64_t count,
                                                          AmaxReduction *amax, float *maximum)
{
    __shared__ uint32_t of_warps[THREADS / WARP];
    Magnitude<T> magnitude;
    await_inputs();
    for (int64_t first = (int64_t{blockIdx.x} * BATCH * THREADS + threadIdx.x) * N; first < count;
         first += int64_t{gridDim.x} * BATCH * THREADS * N) {
        Packed<T, N> batch[BATCH];
        BT_UNROLL
        for (int i = 0; i < BATCH; i++)
            batch[i] = load_packed<T, N>(x, min(first + i * THREADS * N, count - N));
        BT_UNROLL
        for (const auto &vector : batch)
            magnitude.see(vector);
    }
    uint32_t greatest = magnitude.of_warp();
    if (threadIdx.x % WARP == 0)
        of_warps[threadIdx.x / WARP] = greatest;
    __syncthreads();
    if (threadIdx.x > 0)
        return;
    for (uint32_t other : of_warps)
        greatest = max(greatest, other);
    contribute_amax(amax, gridDim.x, greatest, maximum);
}

template <typename T, bool WHOLE>
__global__ __launch_bounds__(Square::THREADS) void quantize_kernel(bt_quantize_args args)
{
    /* From the end, which the cache may still hold. */
    const Square square(args.rows, args.columns, gridDim.x - 1 - blockIdx.x);
    Patch<T> patch;
    await_inputs();
    patch.template read<WHOLE>(square, args.x, args.columns);
    const float scale = bt_fp8_scale(*args.maximum), factor = 1.0f / scale;
    if (blockIdx.x == 0 && threadIdx.x == 0)
        *args.scale = scale;
    square.write<WHOLE>(patch.template narrow<__NV_E4M3>([=](int) { return factor; }), args.plain,
                        args.transposed);
}

} // namespace

bt_fault take_maximum(bt_real type, const void *x, int64_t count, float *maximum,
                      const bt_launch *launch)
{
    return with_vector(type, count, aligned(x), [&](auto t, auto n) {
        int blocks = bt_least(bt_ceil_div(count / n, THREADS * BATCH), 4 * launch->workers);
        launch_early(maximum_kernel<decltype(t), n>, blocks, THREADS, 0, launch, x, count,
                     &scratch_of(launch)->amax, maximum);
    });
}

} // namespace bt

using namespace bt;

bt_fault bt_cuda_quantize(const bt_quantize_args *args, const bt_launch *launch)
{
    bt_quantize_args known = *args;
    if (!args->maximum) {
        float *maximum = &scratch_of(launch)->maximum;
        BT_PASS_FAULT(
            take_maximum(args->type, args->x, args->rows * args->columns, maximum, launch));
        known.maximum = maximum;
    }
    bool whole = (args->rows | args->columns) % PATCH == 0 &&
                 aligned(args->x, args->plain, args->transposed);
    with_real(args->type, [&](auto t) {
        using T = decltype(t);
        launch_early(whole ? quantize_kernel<T, true> : quantize_kernel<T, false>,
                     Square::count(args->rows, args->columns), Square::THREADS, 0, launch, known);
    });
    return launch_fault();
}
