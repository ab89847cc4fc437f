#include "kernels/cuda/maximum.cuh"
#include "kernels/cuda/quantize.cuh"
#include "kernels/workspace.h"

namespace bt
{
namespace
{

constexpr int THREADS = 256, BATCH = 8;

template <typename T>
BT_DEVICE void contribute_block(const Magnitude<T> &magnitude, AmaxReduction *amax, float *maximum)
{
    __shared__ uint32_t of_warps[THREADS / WARP];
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

template <typename T, int N>
__global__ __launch_bounds__(THREADS) void maximum_kernel(const void *x, int64_t count,
                                                          UsedRows used, AmaxReduction *amax,
                                                          float *maximum)
{
    Magnitude<T> magnitude;
    await_inputs();
    count = used.count ? *used.count * used.width : count;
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
    contribute_block(magnitude, amax, maximum);
}

/* The amax of the tokens that have a row; the others may hold anything. A warp takes a token. */
template <typename T, int N>
__global__ __launch_bounds__(THREADS) void dispatched_maximum_kernel(
    const __grid_constant__ bt_quantize_rows_args step, AmaxReduction *amax, float *maximum)
{
    const int lane = threadIdx.x % WARP, width = step.matrix.columns, top_k = step.args.top_k;
    Magnitude<T> magnitude;
    await_inputs();
    for (int64_t token = (blockIdx.x * THREADS + threadIdx.x) / WARP; token < step.args.tokens;
         token += gridDim.x * (THREADS / WARP)) {
        bool has_row = false;
        for (int choice = lane; choice < top_k; choice += WARP)
            has_row |= step.sorting.places[token * top_k + choice] != BT_NO_ROW;
        const int end = __any_sync(ALL_LANES, has_row) ? width : 0;
#pragma unroll BATCH
        for (int column = lane * N; column < end; column += WARP * N)
            magnitude.see(load_packed<T, N>(step.matrix.x, token * width + column));
    }
    contribute_block(magnitude, amax, maximum);
}

template <bool WHOLE, typename T>
BT_DEVICE void write_copies(const bt_quantize_args &args, const Square &square,
                            const Patch<T> &patch)
{
    const float factor = 1.0f / bt_fp8_scale(*args.maximum);
    square.write<WHOLE>(patch.template narrow<__NV_E4M3>([=](int) { return factor; }), args.plain,
                        args.transposed);
}

template <typename T, bool WHOLE>
__global__ __launch_bounds__(Square::THREADS) void quantize_kernel(bt_quantize_args args)
{
    /* From the end, which the cache may still hold. */
    const Square square(args.rows, args.columns, gridDim.x - 1 - blockIdx.x);
    Patch<T> patch;
    await_inputs();
    patch.template read<WHOLE>(square, args.x, args.columns);
    if (blockIdx.x == 0 && threadIdx.x == 0)
        *args.scale = bt_fp8_scale(*args.maximum);
    write_copies<WHOLE>(args, square, patch);
}

template <bool WHOLE>
__global__ __launch_bounds__(Square::THREADS) void quantize_rows_kernel(
    const __grid_constant__ bt_quantize_rows_args step)
{
    const bt_quantize_args &args = step.matrix;
    const Square square(args.rows, args.columns,
                        step.gathers ? Square::in_slabs(args.rows, args.columns, blockIdx.x)
                                     : gridDim.x - 1 - blockIdx.x);
    await_inputs();
    if (blockIdx.x == 0 && threadIdx.x == 0)
        *args.scale = bt_fp8_scale(*args.maximum);
    const int used = step.sorting.offsets[step.args.experts], first = square.row();
    if (square.top >= used)
        return;
    int sources[PATCH];
    BT_UNROLL
    for (int i = 0; i < PATCH; i++)
        sources[i] = first + i >= used ? BT_NO_ROW
                     : step.gathers    ? step.sorting.sources[first + i]
                                       : first + i;
    Patch<bf16> patch;
    patch.read_lines<WHOLE>(square, args.x, args.columns, [&](int i) -> int64_t {
        return sources[i] < 0 || !step.gathers ? sources[i] : sources[i] / int(step.args.top_k);
    });
    write_copies<WHOLE>(args, square, patch);
}

} // namespace

bt_fault take_maximum(bt_real type, const void *x, int64_t count, float *maximum,
                      const bt_launch *launch, UsedRows used)
{
    return with_vector(type, count | used.width, aligned(x), [&](auto t, auto n) {
        int blocks = bt_least(bt_ceil_div(count / n, THREADS * BATCH), 4 * launch->workers);
        launch_early(maximum_kernel<decltype(t), n>, blocks, THREADS, 0, launch, x, count, used,
                     &scratch_of(launch)->amax, maximum);
    });
}

bt_fault quantize_rows(const bt_quantize_rows_args *given, const bt_launch *launch)
{
    bt_quantize_rows_args step = *given;
    bt_quantize_args &args = step.matrix;
    Scratch *scratch = scratch_of(launch);
    if (args.type != BT_REAL_BF16)
        return "experts in fp8 take their tokens in bf16";
    if (step.gathers)
        BT_PASS_FAULT(with_width<WIDE<bf16>>(args.columns, aligned(args.x), [&](auto n) {
            const int blocks =
                bt_least(bt_ceil_div(step.args.tokens * WARP, THREADS), 4 * launch->workers);
            launch_early(dispatched_maximum_kernel<bf16, n>, blocks, THREADS, 0, launch, step,
                         &scratch->amax, &scratch->maximum);
        }));
    else if (!args.maximum)
        BT_PASS_FAULT(take_maximum(args.type, args.x, args.rows * args.columns, &scratch->maximum,
                                   launch,
                                   {step.sorting.offsets + step.args.experts, args.columns}));
    args.maximum = args.maximum ? args.maximum : &scratch->maximum;
    /* Where there is a transposed copy, the rows are padded to whole squares. */
    const bool whole = args.columns % PATCH == 0 && aligned(args.x);
    launch_early(whole ? quantize_rows_kernel<true> : quantize_rows_kernel<false>,
                 Square::count(args.rows, args.columns), Square::THREADS, 0, launch, step);
    return launch_fault();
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
