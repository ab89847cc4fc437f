#include "kernels/cuda/block_scales.cuh"
#include "kernels/cuda/maximum.cuh"
#include "kernels/cuda/norm.cuh"
#include "kernels/cuda/quantize.cuh"
#include "kernels/workspace.h"

namespace bt
{
namespace
{

constexpr int THREADS = 256, BATCH = 8;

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

/* Four codes times a power of two. The products are exact in fp16, or far too small to matter. */
BT_DEVICE uint32_t rescaled(uint32_t codes, __half2 factor)
{
    const auto pair = [&](uint16_t two) -> uint32_t {
        const __half2 x = __nv_cvt_fp8x2_to_halfraw2(two, __NV_E4M3);
        return __nv_cvt_halfraw2_to_fp8x2(x * factor, __NV_SATFINITE, __NV_E4M3);
    };
    return pair(codes) | pair(codes >> 16) << 16;
}

__global__ __launch_bounds__(Square::THREADS) void unify_scales_kernel(bt_quantize_args args,
                                                                       BlockScales blocks)
{
    const Square square(args.rows, args.columns, gridDim.x - 1 - blockIdx.x);
    uint2 lines[PATCH] = {};
    uint64_t exponents = 0;
    await_inputs();
    if (square.row() < args.rows && square.column() < args.columns) {
        exponents = *reinterpret_cast<const uint64_t *>(
            blocks.exponents + int(square.column()) / blocks.columns * blocks.rows + square.row());
        BT_UNROLL
        for (int i = 0; i < PATCH; i++)
            lines[i] = *reinterpret_cast<const uint2 *>(
                args.plain + (square.row() + i) * args.columns + square.column());
    }
    const float scale = bt_fp8_scale(*args.maximum), inverse = 1.0f / scale;
    if (blockIdx.x == 0 && threadIdx.x == 0)
        *args.scale = scale;
    Codes codes;
    BT_UNROLL
    for (int i = 0; i < PATCH; i++) {
        const __half2 factor =
            __float2half2_rn(__uint_as_float(uint8_t(exponents >> 8 * i) << 23) * inverse);
        codes.words[i][0] = rescaled(lines[i].x, factor);
        codes.words[i][1] = rescaled(lines[i].y, factor);
    }
    square.write<true>(codes, args.plain, args.transposed);
}

template <bool WHOLE>
__global__ __launch_bounds__(Square::THREADS) void transpose_kernel(bt_transpose_fp8_args args)
{
    const Square square(args.rows, args.columns, blockIdx.x);
    const int64_t rows = args.rows - square.row(), columns = args.columns - square.column();
    const uint8_t *from = args.plain + square.row() * args.columns + square.column();
    Codes codes = {};
    await_inputs();
    BT_UNROLL
    for (int i = 0; i < PATCH; i++) {
        if (i >= rows || columns <= 0)
            continue;
        if constexpr (WHOLE) {
            const uint2 line = __ldcs(reinterpret_cast<const uint2 *>(from + i * args.columns));
            codes.words[i][0] = line.x, codes.words[i][1] = line.y;
        } else {
            BT_UNROLL
            for (int j = 0; j < PATCH; j++)
                codes.words[i][j / 4] |= j < columns ? from[i * args.columns + j] << j % 4 * 8 : 0;
        }
    }
    square.write<WHOLE>(codes, nullptr, args.transposed);
}

/* Makes the norm's output anew from its moments, to the same bits. */
__global__ __launch_bounds__(Square::THREADS) void norm_quantize_kernel(bt_norm_args norm,
                                                                        bt_quantize_args args)
{
    const Square square(args.rows, args.columns, blockIdx.x);
    Patch<bf16> patch;
    await_inputs();
    patch.read<true>(square, norm.x, args.columns);
    if (blockIdx.x == 0 && threadIdx.x == 0)
        *args.scale = bt_fp8_scale(*args.maximum);
    if (square.row() < args.rows && square.column() < args.columns) {
        const NormColumns<PATCH> columns(norm, square.column());
        const Floats<2 *PATCH> moments = load<float, 2 * PATCH>(norm.moments, 2 * square.row());
        BT_UNROLL
        for (int i = 0; i < PATCH; i++)
            patch.lines[i] = pack<bf16>(
                columns.apply(patch.lines[i].unpack(), moments[2 * i], moments[2 * i + 1]));
    }
    write_copies<true>(args, square, patch);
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

bt_fault unify_scales(const bt_quantize_args &args, BlockScales scales, const bt_launch *launch)
{
    launch_early(unify_scales_kernel, Square::count(args.rows, args.columns), Square::THREADS, 0,
                 launch, args, scales);
    return launch_fault();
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

/* A first pass takes only the moments and the amax, so the norm's output is never stored. */
bt_fault bt_cuda_norm_quantize(const bt_norm_quantize_args *args, const bt_launch *launch)
{
    bt_norm_args norm = args->norm;
    bt_quantize_args copies = args->copies;
    float *maximum = &scratch_of(launch)->maximum;
    const bool whole =
        norm.type == BT_REAL_BF16 && (copies.rows | copies.columns) % PATCH == 0 &&
        aligned(norm.x, norm.weight, norm.bias, norm.moments, copies.plain, copies.transposed);
    norm.y = whole ? nullptr : norm.y;
    copies.maximum = maximum;
    BT_PASS_FAULT(norm_with_amax(norm, maximum, launch));
    if (!whole)
        return bt_cuda_quantize(&copies, launch);
    launch_early(norm_quantize_kernel, Square::count(copies.rows, copies.columns), Square::THREADS,
                 0, launch, norm, copies);
    return launch_fault();
}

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

bt_fault bt_cuda_transpose_fp8(const bt_transpose_fp8_args *args, const bt_launch *launch)
{
    const bool whole =
        (args->rows | args->columns) % PATCH == 0 && aligned(args->plain, args->transposed);
    launch_early(whole ? transpose_kernel<true> : transpose_kernel<false>,
                 Square::count(args->rows, args->columns), Square::THREADS, 0, launch, *args);
    return launch_fault();
}
