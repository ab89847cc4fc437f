/* How a block of the thin product lays out a stage of its operands, and copies them there. */
#ifndef BT_KERNELS_CUDA_THIN_STAGE_CUH
#define BT_KERNELS_CUDA_THIN_STAGE_CUH

#include <algorithm>

#include "kernels/cuda/vector.cuh"

namespace bt::thin
{

constexpr int THREADS = 256, WARPS = THREADS / WARP;
constexpr int TILE_ROWS = 16, PIECE = 16; /* a piece is the bytes of one copy */

/* Leaves room for a block of the next kernel, which fills its stages while this one works. */
constexpr int SHARED_BYTES = 99 << 10;

/* A block has up to TILES tiles of weight rows, and x has up to X_ROWS rows. In a step, a warp
 * takes four pieces of each of its rows. */
template <bool IS_MXFP4, int TILES, int X_ROWS>
struct Shape {
    static constexpr bool MXFP4 = IS_MXFP4;
    static constexpr int ROWS = TILES * TILE_ROWS, GROUPS = X_ROWS / 8;
    static constexpr int WARP_TILES = std::min(TILES, 2);
    static constexpr int ROW_WARPS = TILES / WARP_TILES, DEPTH_WARPS = WARPS / ROW_WARPS;
    static constexpr int PIECES = 64 / TILES, STEPS = PIECES / 4 / DEPTH_WARPS;
    static constexpr int PIECE_DEPTH = MXFP4 ? BT_MXFP4_BLOCK : 8, DEPTH = PIECES * PIECE_DEPTH;
    static constexpr int X_PIECES = DEPTH / 8;

    struct Stage {
        uint4 weights[ROWS][PIECES], x[X_ROWS][X_PIECES];
        uint8_t exponents[MXFP4 ? ROWS : 16][PIECES];
    };
    static constexpr int STAGES = SHARED_BYTES / sizeof(Stage);

    /* Pieces are permuted, so that the eight lanes that read together meet every bank. */
    static BT_DEVICE int weight_place(int row, int piece)
    {
        return piece ^ row % 2 * 4;
    }

    static BT_DEVICE int x_place(int row, int piece)
    {
        return MXFP4 ? piece ^ (piece / 8 % 2 + row % 2 * 2) : weight_place(row, piece);
    }
};

/* Gives zeros unless `inside`, and then reads nothing. */
BT_DEVICE void copy_piece(void *to, const void *from, bool inside)
{
    asm volatile("{ .reg .pred outside; setp.eq.b32 outside, %2, 0;\n"
                 "cp.async.cg.shared.global [%0], [%1], 16, outside; }" ::"r"(shared_address(to)),
                 "l"(from), "r"(int{inside})
                 : "memory");
}

BT_DEVICE void copy_word(void *to, const void *from, bool inside)
{
    asm volatile("{ .reg .pred outside; setp.eq.b32 outside, %2, 0;\n"
                 "cp.async.ca.shared.global [%0], [%1], 4, outside; }" ::"r"(shared_address(to)),
                 "l"(from), "r"(int{inside})
                 : "memory");
}

BT_DEVICE void commit_copies()
{
    asm volatile("cp.async.commit_group;" ::: "memory");
}

template <int PENDING>
BT_DEVICE void await_copies()
{
    asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

/* A block's part of the operands: `rows` rows of weights, over `pieces` pieces of each. */
template <typename S>
struct Source {
    const uint4 *weights, *x;
    const uint8_t *exponents;
    int rows, x_rows, pieces, stride; /* the stride is in pieces too */

    BT_DEVICE void copy_weights(typename S::Stage &stage, int index) const
    {
        constexpr int ROWS_AT_ONCE = THREADS / S::PIECES, WORDS = S::PIECES / 4;
        const int top = threadIdx.x / S::PIECES, piece = threadIdx.x % S::PIECES;
        const int at = index * S::PIECES + piece, limit = at < pieces ? rows : 0;
        BT_UNROLL
        for (int i = 0; i < S::ROWS; i += ROWS_AT_ONCE)
            copy_piece(&stage.weights[top + i][S::weight_place(top, piece)],
                       weights + ((top + i) * stride + at), top + i < limit);
        if constexpr (S::MXFP4) {
            const int row = threadIdx.x / WORDS, first = threadIdx.x % WORDS * 4;
            const int block = index * S::PIECES + first;
            copy_word(&stage.exponents[row][first], exponents + (row * stride + block),
                      row < rows && block < pieces);
        }
    }

    /* The rows that x lacks are left as they were: they reach only sums that nobody reads. */
    BT_DEVICE void copy_x(typename S::Stage &stage, int index) const
    {
        constexpr int SPREAD = S::X_PIECES / S::PIECES;
        const int piece = threadIdx.x % S::X_PIECES, at = index * S::X_PIECES + piece;
        BT_UNROLL
        for (int i = 0; i < 8 * S::GROUPS; i += THREADS / S::X_PIECES) {
            const int row = i + threadIdx.x / S::X_PIECES;
            if (row < x_rows)
                copy_piece(&stage.x[row][S::x_place(row, piece)], x + (row * stride * SPREAD + at),
                           at < pieces * SPREAD);
        }
    }

    /* Asks for the weights of later stages to be brought to the second-level cache. */
    BT_DEVICE void prefetch([[maybe_unused]] int index, [[maybe_unused]] int count) const
    {
#if __CUDA_ARCH__ >= 900
        const int first = index * S::PIECES, bytes = min(count * S::PIECES, pieces - first) * PIECE;
        if (threadIdx.x < rows && bytes > 0)
            asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(
                             weights + (threadIdx.x * stride + first)),
                         "r"(bytes)
                         : "memory");
#endif
    }
};

} // namespace bt::thin

#endif
