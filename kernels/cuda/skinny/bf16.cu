/* The bf16 skinny GEMM. Blocks stream their rows of weights, and x, through shared memory. */
#include "kernels/cuda/skinny/common.cuh"

namespace bt::skinny
{
namespace
{

/* Leaves room for a block of the next kernel, which fills its stages while this one works. */
constexpr int SHARED_BYTES = 99 << 10;
constexpr int MOST_TILES = 8;

/* A block has up to TILES tiles of weight rows, and x has up to X_ROWS rows. In a step, a warp
 * takes four pieces of each of its rows. */
template <int TILES, int X_ROWS>
struct Shape {
    static constexpr int ROWS = TILES * TILE_ROWS, GROUPS = X_ROWS / 8;
    static constexpr int WARP_TILES = std::min(TILES, 2);
    static constexpr int ROW_WARPS = TILES / WARP_TILES, DEPTH_WARPS = WARPS / ROW_WARPS;
    static constexpr int PIECES = 64 / TILES, STEPS = PIECES / 4 / DEPTH_WARPS;

    struct Stage {
        uint4 weights[ROWS][PIECES], x[X_ROWS][PIECES];
    };
    static constexpr int STAGES = SHARED_BYTES / sizeof(Stage);
};

/* Pieces are permuted, so that the eight lanes that read together meet every bank. */
BT_DEVICE int place_of(int row, int piece)
{
    return piece ^ row % 2 * 4;
}

/* A block's part of the operands: `rows` rows of weights, of `pieces` pieces each. */
template <typename S>
struct Source {
    const uint4 *weights, *x;
    int rows, x_rows, pieces;

    BT_DEVICE void copy_weights(typename S::Stage &stage, int index) const
    {
        const int top = threadIdx.x / S::PIECES, piece = threadIdx.x % S::PIECES;
        const int at = index * S::PIECES + piece, limit = at < pieces ? rows : 0;
        BT_UNROLL
        for (int i = 0; i < S::ROWS; i += THREADS / S::PIECES)
            copy_piece(&stage.weights[top + i][place_of(top, piece)],
                       weights + ((top + i) * pieces + at), top + i < limit);
    }

    /* The rows that x lacks are left as they were: they reach only sums that nobody reads. */
    BT_DEVICE void copy_x(typename S::Stage &stage, int index) const
    {
        const int piece = threadIdx.x % S::PIECES, at = index * S::PIECES + piece;
        BT_UNROLL
        for (int i = 0; i < 8 * S::GROUPS; i += THREADS / S::PIECES) {
            const int row = i + threadIdx.x / S::PIECES;
            if (row < x_rows)
                copy_piece(&stage.x[row][place_of(row, piece)], x + (row * pieces + at),
                           at < pieces);
        }
    }
};

template <typename S>
struct Warp {
    /* A lane has weight rows `top` and every eighth after it. */
    const int line = threadIdx.x % WARP / 4, layer = threadIdx.x / WARP / S::ROW_WARPS;
    const int top = threadIdx.x / WARP % S::ROW_WARPS * S::WARP_TILES * TILE_ROWS + line;
    float sums[S::WARP_TILES][S::GROUPS][4] = {};

    BT_DEVICE void multiply(const typename S::Stage &stage)
    {
        BT_UNROLL
        for (int step = 0; step < S::STEPS; step++) {
            const int place = place_of(line, (layer * S::STEPS + step) * 4 + threadIdx.x % 4);
            Piece weights[2 * S::WARP_TILES];
            BT_UNROLL
            for (int i = 0; i < 2 * S::WARP_TILES; i++)
                weights[i] = read_piece(stage.weights[top + 8 * i][place]);
            BT_UNROLL
            for (int group = 0; group < S::GROUPS; group++) {
                const Piece x = read_piece(stage.x[8 * group + line][place]);
                BT_UNROLL
                for (int tile = 0; tile < S::WARP_TILES; tile++)
                    multiply_pieces(sums[tile][group], weights[2 * tile], weights[2 * tile + 1], x);
            }
        }
    }
};

template <typename S>
BT_DEVICE void stream(const Source<S> &source, typename S::Stage *stages, Warp<S> &warp)
{
    const int count = (source.pieces + S::PIECES - 1) / S::PIECES, early = min(count, S::STAGES);
    for (int i = 0; i < early; i++)
        source.copy_weights(stages[i], i);
    await_inputs_in_chain();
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

template <typename S>
__global__ __launch_bounds__(THREADS, 2) void bf16_kernel(const __grid_constant__ bt_gemm_args p)
{
    extern __shared__ uint4 memory[];
    const auto [first, rows] = share_of(p.n);
    const int pieces = p.k / 8;
    const Source<S> source = {static_cast<const uint4 *>(p.b.data) + first * pieces,
                              static_cast<const uint4 *>(p.a.data), rows, int(p.m), pieces};
    Warp<S> warp;
    stream(source, reinterpret_cast<typename S::Stage *>(memory), warp);

    using Sums = Layer<S::GROUPS, S::ROWS>;
    Sums *layers = reinterpret_cast<Sums *>(memory);
    __syncthreads();
    layers[warp.layer].write(warp.sums, warp.top);
    __syncthreads();
    for (int i = threadIdx.x; i < p.m * Sums::PAIRS; i += THREADS)
        if (const int column = i % Sums::PAIRS * 2; column < rows)
            finish(p, i / Sums::PAIRS, first + column, layers->total(i, S::DEPTH_WARPS));
}

template <typename S>
bt_fault start(const bt_gemm_args &p, const bt_launch *launch)
{
    static_assert(S::STAGES >= 3);
    const int64_t shares = bt_round_up(bt_ceil_div(p.n, S::ROWS), launch->workers);
    const size_t bytes = S::STAGES * sizeof(typename S::Stage);
    BT_PASS_FAULT(allow_shared_bytes(bf16_kernel<S>, bytes));
    BT_PASS_FAULT(fault_of(cudaFuncSetAttribute(bf16_kernel<S>,
                                                cudaFuncAttributePreferredSharedMemoryCarveout,
                                                cudaSharedmemCarveoutMaxShared)));
    launch_early(bf16_kernel<S>, bt_least(shares, (p.n + 1) / 2), THREADS, bytes, launch, p);
    return launch_fault();
}

template <int X_ROWS>
bt_fault start_fitting(const bt_gemm_args &p, const bt_launch *launch)
{
    const int64_t tiles = bt_ceil_div(p.n, TILE_ROWS * launch->workers);
    return tiles == 1   ? start<Shape<1, X_ROWS>>(p, launch)
           : tiles == 2 ? start<Shape<2, X_ROWS>>(p, launch)
           : tiles <= 4 ? start<Shape<4, X_ROWS>>(p, launch)
                        : start<Shape<MOST_TILES, X_ROWS>>(p, launch);
}

} // namespace

bt_fault multiply_bf16(const bt_gemm_args &matmul, const bt_launch *launch)
{
    return matmul.m <= 8 ? start_fitting<8>(matmul, launch) : start_fitting<16>(matmul, launch);
}

} // namespace bt::skinny
