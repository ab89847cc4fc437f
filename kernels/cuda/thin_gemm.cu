/* Products of up to 16 rows, whose pace is that at which memory gives the weights. The blocks share
 * the weights' rows evenly, and stream them through shared memory. Where that would have each block
 * read more of x than of the weights, they split k as well. */
#include "kernels/cuda/activation.cuh"
#include "kernels/cuda/arrival.cuh"
#include "kernels/cuda/thin/multiply.cuh"
#include "kernels/workspace.h"

namespace bt::thin
{
namespace
{

constexpr int MOST_ROWS = 16;
constexpr int PREFETCHED_STAGES = 4, MOST_TILES = 8;

struct Problem : bt_gemm_args {
    const uint8_t *exponents;
    float2 *parts; /* [blocks, rows of x, pairs of weight rows] */
    uint32_t *arrivals;
    int prefetched;
};

/* Stores two adjacent sums of a row. */
BT_DEVICE void finish(const Problem &p, int row, int64_t column, float2 sums)
{
    const int64_t at = row * p.n + column;
    const int count = column + 1 < p.n ? 2 : 1;
    Floats<2> pair = {sums.x, sums.y};
    BT_UNROLL
    for (int i = 0; i < 2; i++)
        if (i < count)
            pair[i] = pair[i] + load_addend<float, 1>(p.bias, column + i)[0] +
                      load_addend<bf16, 1>(p.addend, at + i)[0];
    const auto store_pair = [&](void *to) {
        store<bf16, 1>(to, at, {pair[0]});
        if (count == 2)
            store<bf16, 1>(to, at + 1, {pair[1]});
    };
    pair = pack<bf16>(pair).unpack();
    store_pair(p.out);
    if (p.epilogue != BT_EPILOGUE_ACTIVATE)
        return;
    if (p.function == BT_ACTIVATE_SWIGLU)
        return store<bf16>(p.activated, at / 2, swiglu<bf16>(pair));
    pair = activate<bf16>(p.function, pair);
    store_pair(p.activated);
}

template <typename S>
BT_DEVICE void stream(const Source<S> &source, typename S::Stage *stages, Warp<S> &warp,
                      int prefetched)
{
    const int count = (source.pieces + S::PIECES - 1) / S::PIECES, early = min(count, S::STAGES);
    for (int i = 0; i < early; i++)
        source.copy_weights(stages[i], i);
    source.prefetch(S::STAGES, prefetched);
    await_inputs();
    for (int i = 0; i < S::STAGES; i++) {
        if (i < early)
            source.copy_x(stages[i], i);
        if (i > 0)
            commit_copies();
    }
    /* The first two stages share a group, so that the loop finds each stage as far back. */
    for (int i = 0, slot = 0, spent = 0; i < count; i++) {
        await_copies<S::STAGES - 2>();
        __syncthreads();
        if (const int next = i - 1 + S::STAGES; i > 0) {
            if (next < count) {
                source.copy_weights(stages[spent], next);
                source.copy_x(stages[spent], next);
            }
            commit_copies();
        }
        warp.multiply(stages[slot]);
        spent = slot;
        slot = slot + 1 == S::STAGES ? 0 : slot + 1;
    }
}

/* The grid is [shares of the weights' rows, shares of k]. */
template <typename S>
__global__ __launch_bounds__(THREADS, 2) void thin_kernel(const __grid_constant__ Problem p)
{
    extern __shared__ uint4 memory[];
    const int64_t pairs = (p.n + 1) / 2, first = pairs * blockIdx.x / gridDim.x * 2;
    const int rows = bt_least(pairs * (blockIdx.x + 1) / gridDim.x * 2, p.n) - first;
    const int stride = p.k / S::PIECE_DEPTH, stages = (stride + S::PIECES - 1) / S::PIECES;
    const int begin = stages * blockIdx.y / gridDim.y * S::PIECES;
    const int end = min(int(stages * (blockIdx.y + 1) / gridDim.y * S::PIECES), stride);
    const int64_t corner = first * stride + begin;
    const Source<S> source = {static_cast<const uint4 *>(p.b.data) + corner,
                              static_cast<const uint4 *>(p.a.data) + begin * (S::PIECE_DEPTH / 8),
                              S::MXFP4 ? p.exponents + corner : nullptr,
                              rows,
                              int(p.m),
                              end - begin,
                              stride};
    Warp<S> warp;
    stream(source, reinterpret_cast<typename S::Stage *>(memory), warp, p.prefetched);

    constexpr int PAIRS = S::ROWS / 2, X_ROWS = 8 * S::GROUPS;
    auto *layers = reinterpret_cast<float(*)[X_ROWS][S::ROWS + 4]>(memory);
    __syncthreads();
    BT_UNROLL
    for (int i = 0; i < S::WARP_TILES * S::GROUPS * 4; i++) {
        const int tile = i / 4 / S::GROUPS, group = i / 4 % S::GROUPS;
        layers[warp.layer][8 * group + 2 * warp.quarter + i % 2]
              [warp.top + tile * TILE_ROWS + i % 4 / 2 * 8] = warp.sums[tile][group][i % 4];
    }
    __syncthreads();

    constexpr int PART = X_ROWS * PAIRS, TURNS = (PART + THREADS - 1) / THREADS;
    const auto each_pair = [&](auto visit) {
        BT_UNROLL
        for (int turn = 0; turn < TURNS; turn++)
            if (const int i = turn * THREADS + threadIdx.x; i / PAIRS < p.m && i % PAIRS * 2 < rows)
                visit(turn, i);
    };
    float2 sums[TURNS] = {}, *parts = p.parts + blockIdx.x * gridDim.y * PART;
    each_pair([&](int turn, int i) {
        for (int layer = 0; layer < S::DEPTH_WARPS; layer++) {
            sums[turn].x += layers[layer][i / PAIRS][i % PAIRS * 2];
            sums[turn].y += layers[layer][i / PAIRS][i % PAIRS * 2 + 1];
        }
    });
    if (gridDim.y > 1) {
        each_pair([&](int turn, int i) {
            parts[blockIdx.y * PART + i] = sums[turn];
            sums[turn] = {};
        });
        if (!arrives_last(&p.arrivals[blockIdx.x], gridDim.y))
            return;
        for (int split = 0; split < gridDim.y; split += 4) {
            float2 loaded[4][TURNS] = {};
            BT_UNROLL
            for (int j = 0; j < 4; j++)
                if (split + j < gridDim.y)
                    each_pair([&](int turn, int i) {
                        loaded[j][turn] = __ldcg(&parts[(split + j) * PART + i]);
                    });
            BT_UNROLL
            for (int j = 0; j < 4 * TURNS; j++) {
                sums[j % TURNS].x += loaded[j / TURNS][j % TURNS].x;
                sums[j % TURNS].y += loaded[j / TURNS][j % TURNS].y;
            }
        }
    }
    each_pair([&](int turn, int i) { finish(p, i / PAIRS, first + i % PAIRS * 2, sums[turn]); });
}

template <typename S>
bt_fault start(const Problem &p, const bt_launch *launch)
{
    static_assert(S::STAGES >= 3);
    const int64_t workers = bt_least(launch->workers, Scratch::ARRIVALS);
    const int64_t least = bt_ceil_div(p.n, S::ROWS), stages = bt_ceil_div(p.k, S::DEPTH);
    const int64_t splits =
        S::MXFP4 ? std::max<int64_t>(bt_least(workers / least, stages / 2), 1) : 1;
    const int64_t shares = bt_least(bt_round_up(least * splits, workers) / splits, (p.n + 1) / 2);
    const size_t bytes = S::STAGES * sizeof(typename S::Stage);
    BT_PASS_FAULT(allow_shared_bytes(thin_kernel<S>, bytes));
    BT_PASS_FAULT(fault_of(cudaFuncSetAttribute(thin_kernel<S>,
                                                cudaFuncAttributePreferredSharedMemoryCarveout,
                                                cudaSharedmemCarveoutMaxShared)));
    launch_early(thin_kernel<S>, dim3(shares, splits), THREADS, bytes, launch, p);
    return launch_fault();
}

template <int X_ROWS>
bt_fault start_fitting(const Problem &p, const bt_launch *launch)
{
    if (p.exponents)
        return start<Shape<true, 8, X_ROWS>>(p, launch);
    const int64_t tiles = bt_least(bt_ceil_div(p.n, TILE_ROWS * launch->workers), MOST_TILES);
    return tiles == 1   ? start<Shape<false, 1, X_ROWS>>(p, launch)
           : tiles == 2 ? start<Shape<false, 2, X_ROWS>>(p, launch)
           : tiles <= 4 ? start<Shape<false, 4, X_ROWS>>(p, launch)
                        : start<Shape<false, 8, X_ROWS>>(p, launch);
}

bt_fault multiply_in_bands(const bt_thin_gemm_args &args, const bt_launch *launch)
{
    const bt_gemm_args &whole = args.product;
    Scratch *scratch = scratch_of(launch);
    for (int64_t top = 0; top < whole.m; top += MOST_ROWS) {
        const auto from_top = [&](const void *array, int64_t width) {
            return array ? static_cast<bf16 *>(const_cast<void *>(array)) + top * width : nullptr;
        };
        Problem p = {whole, args.exponents, reinterpret_cast<float2 *>(scratch->staging),
                     scratch->arrivals, PREFETCHED_STAGES};
        p.m = bt_least(whole.m - top, MOST_ROWS);
        p.a.data = from_top(p.a.data, p.k);
        p.addend = from_top(p.addend, p.n);
        p.out = from_top(p.out, p.n);
        p.activated = from_top(p.activated, p.function == BT_ACTIVATE_SWIGLU ? p.n / 2 : p.n);
        BT_PASS_FAULT(p.m <= 8 ? start_fitting<8>(p, launch) : start_fitting<16>(p, launch));
    }
    return nullptr;
}

template <typename T>
__global__ void unpack_kernel(bt_thin_gemm_args args)
{
    const int64_t word = flat_index();
    if (word >= args.product.n * args.product.k / 8)
        return;
    const uint32_t codes = static_cast<const uint32_t *>(args.product.b.data)[word];
    const float scale = bt_mxfp4_scale(args.exponents[word / 4]);
    Floats<8> numbers;
    BT_UNROLL
    for (int i = 0; i < 8; i++)
        numbers[i] = bt_mxfp4_number(codes >> 4 * i) * scale;
    store<T>(args.product.out, 8 * word, numbers);
}

bt_fault unpack_and_multiply(const bt_thin_gemm_args &args, const bt_launch *launch)
{
    bt_gemm_args wide = args.product;
    bt_workspace workspace = {static_cast<char *>(launch->workspace), 0};
    bt_thin_gemm_args unpacking = args;
    wide.b.data = unpacking.product.out =
        bt_workspace_take(&workspace, wide.n * wide.k * bt_real_bytes(wide.type));
    with_real(wide.type, [&](auto t) {
        launch_flat(unpack_kernel<decltype(t)>, wide.n * wide.k / 8, &unpacking, launch);
    });
    BT_PASS_FAULT(launch_fault());
    const bt_launch rest = bt_workspace_rest(&workspace, launch);
    return bt_cuda_gemm(&wide, &rest);
}

} // namespace
} // namespace bt::thin

using namespace bt;

bt_fault bt_cuda_thin_gemm(const bt_thin_gemm_args *args, const bt_launch *launch)
{
    const bt_gemm_args &p = args->product;
    const bool wide = aligned(p.a.data, p.b.data, args->exponents);
    if (!args->exponents)
        return wide && p.type == BT_REAL_BF16 && p.m <= thin::MOST_ROWS && p.k % 8 == 0
                   ? thin::multiply_in_bands(*args, launch)
                   : bt_cuda_gemm(&p, launch);
    if (!wide)
        return "the operands of an MXFP4 product must be aligned to 16 bytes";
    return bt_thin_gemm_unpacks_in_registers(&p, BT_TARGET_CUDA)
               ? thin::multiply_in_bands(*args, launch)
               : thin::unpack_and_multiply(*args, launch);
}
