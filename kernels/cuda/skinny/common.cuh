/* What the skinny GEMMs in bf16 and in MXFP4 have in common. The weights are the tensor cores'
 * left operand, so that x may have as few as eight rows. A lane takes whole pieces: the order of k
 * is free, as long as both operands have the same. */
#ifndef BT_KERNELS_CUDA_SKINNY_COMMON_CUH
#define BT_KERNELS_CUDA_SKINNY_COMMON_CUH

#include <algorithm>

#include "kernels/cuda/activation.cuh"
#include "kernels/cuda/attention/math.cuh"

namespace bt::skinny
{

constexpr int THREADS = 256, WARPS = THREADS / WARP;
constexpr int MOST_ROWS = 16;             /* of x */
constexpr int TILE_ROWS = 16, PIECE = 16; /* a piece is the bytes of one load */

using Piece = attention::Words<4>;

/* Each takes up to MOST_ROWS rows. */
bt_fault multiply_bf16(const bt_gemm_args &matmul, const bt_launch *launch);
bt_fault multiply_mxfp4(const bt_gemm_args &matmul, const uint8_t *exponents,
                        const bt_launch *launch);

BT_DEVICE Piece read_piece(const uint4 &from)
{
    const uint4 x = from;
    return {x.x, x.y, x.z, x.w};
}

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

/* A block's even share of the weights' rows, which stay in pairs. */
struct Share {
    int64_t first;
    int rows;
};

BT_DEVICE Share share_of(int64_t n)
{
    const int64_t pairs = (n + 1) / 2, first = pairs * blockIdx.x / gridDim.x * 2;
    return {first, int(bt_least(pairs * (blockIdx.x + 1) / gridDim.x * 2, n) - first)};
}

/* A lane's pieces of two weight rows that are eight apart, times its piece of a row of x. */
BT_DEVICE void multiply_pieces(float (&sums)[4], const Piece &upper, const Piece &lower,
                               const Piece &x)
{
    BT_UNROLL
    for (int i = 0; i < 4; i += 2)
        attention::Bf16Math::multiply_add(
            sums, {upper.word[i], lower.word[i], upper.word[i + 1], lower.word[i + 1]},
            {x.word[i], x.word[i + 1]});
}

/* A warp's sums in shared memory, by row of x and weight row. */
template <int GROUPS, int ROWS>
struct Layer {
    static constexpr int PAIRS = ROWS / 2, COUNT = 8 * GROUPS * PAIRS;
    float sums[8 * GROUPS][ROWS + 4];

    template <int TILES>
    BT_DEVICE void write(const float (&own)[TILES][GROUPS][4], int top)
    {
        BT_UNROLL
        for (int i = 0; i < TILES * GROUPS * 4; i++) {
            const int tile = i / 4 / GROUPS, group = i / 4 % GROUPS;
            sums[8 * group + threadIdx.x % 4 * 2 + i % 2][top + tile * TILE_ROWS + i % 4 / 2 * 8] =
                own[tile][group][i % 4];
        }
    }

    BT_DEVICE float2 &pair(int index)
    {
        return *reinterpret_cast<float2 *>(&sums[index / PAIRS][index % PAIRS * 2]);
    }

    /* Over this layer and those after it. */
    BT_DEVICE float2 total(int index, int layers)
    {
        float2 all = {};
        for (int layer = 0; layer < layers; layer++)
            all.x += this[layer].pair(index).x, all.y += this[layer].pair(index).y;
        return all;
    }
};

/* Stores two adjacent sums of a row. */
BT_DEVICE void finish(const bt_gemm_args &p, int row, int64_t column, float2 sums)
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
    if (bt_is_gated(p.function))
        return store<bf16>(p.activated, at / 2, gated<bf16>(p.function, p.limit, pair));
    pair = activate<bf16>(p.function, pair);
    store_pair(p.activated);
}

} // namespace bt::skinny

#endif
