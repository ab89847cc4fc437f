/* The MXFP4 skinny GEMM. Unpacking takes half as long as the memory does, so the two must overlap.
 * Each warp therefore loads its own steps along k straight into registers, and waits for no other.
 * Where few rows of weights would have a block read more of x than of them, a cluster of two blocks
 * splits k. */
#include <cooperative_groups.h>

#include "kernels/cuda/skinny/common.cuh"

namespace bt::skinny
{
namespace
{

constexpr int STEP = 4 * BT_MXFP4_BLOCK; /* along k: a block for each of four lanes */
constexpr int MOST_TILES = 4, RESIDENT_BLOCKS = 2;

BT_DEVICE uint32_t times(uint32_t pair, uint32_t factors)
{
    uint32_t matmul;
    asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(matmul) : "r"(pair), "r"(factors), "r"(0x80008000));
    return matmul;
}

/* The greatest exponent at which one factor makes up for both the block's scale and 2^-126. */
constexpr uint32_t USUAL_EXPONENTS = 128;

/* Eight codes as bf16 pairs, code i beside code i + 4. A code's bits, put at the sign and at the
 * bottom of the exponent, are its number times 2^-126. One multiplication makes both shifts. */
template <bool USUAL>
BT_DEVICE Piece unpack_codes(uint32_t codes, uint32_t exponent)
{
    constexpr uint32_t BOTH_HALVES = 0x10001 << 7;
    const uint32_t factor =
        ((USUAL ? exponent : min(exponent, USUAL_EXPONENTS)) + 126) * BOTH_HALVES;
    const uint32_t rest =
        exponent == BT_MXFP4_NAN ? ~0u : (max(exponent, USUAL_EXPONENTS) - 1) * BOTH_HALVES;
    Piece pairs;
    BT_UNROLL
    for (int i = 0; i < 4; i++) {
        const uint32_t two = codes >> i / 2 * 8 & 0x000f000f << i % 2 * 4;
        pairs.word[i] = times(two * (0x1040 >> i % 2 * 4) & 0x81c081c0, factor);
        if (!USUAL)
            pairs.word[i] = times(pairs.word[i], rest);
    }
    return pairs;
}

/* Eight elements of x in that order. */
BT_DEVICE Piece interleave(const Piece &x)
{
    return {__byte_perm(x.word[0], x.word[2], 0x5410), __byte_perm(x.word[0], x.word[2], 0x7632),
            __byte_perm(x.word[1], x.word[3], 0x5410), __byte_perm(x.word[1], x.word[3], 0x7632)};
}

/* Weights are read once, and leave the first-level cache to x. As `.nc`, the first loads would be
 * free to move behind the wait for the inputs, and ptxas does move them. */
BT_DEVICE Piece load_codes(const uint4 *from)
{
    Piece p;
    asm volatile("ld.global.L1::no_allocate.L2::128B.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(p.word[0]), "=r"(p.word[1]), "=r"(p.word[2]), "=r"(p.word[3])
                 : "l"(from));
    return p;
}

/* A lane's operands in one step: a block of every eighth weight row, and of every eighth of x. */
template <int TILES, int GROUPS>
struct Lane {
    Piece codes[2 * TILES] = {}, x[GROUPS][4];
    float sums[TILES][GROUPS][4] = {};

    BT_DEVICE void load_weights(const uint4 *from, int stride, int rows)
    {
        BT_UNROLL
        for (int i = 0; i < 2 * TILES; i++)
            if (8 * i < rows)
                codes[i] = load_codes(from + 8 * i * stride);
    }

    BT_DEVICE void load_x(const uint4 *from, int stride, int rows)
    {
        BT_UNROLL
        for (int i = 0; i < 4 * GROUPS; i++)
            x[i / 4][i % 4] =
                i / 4 * 8 < rows ? read_piece(from[i / 4 * 8 * stride + i % 4]) : Piece{};
    }

    template <bool USUAL>
    BT_DEVICE void multiply(const uint32_t (&exponents)[2 * TILES])
    {
        BT_UNROLL
        for (int word = 0; word < 4; word++) {
            BT_UNROLL
            for (int tile = 0, i = 0; tile < TILES; tile++, i += 2) {
                const Piece upper = unpack_codes<USUAL>(codes[i].word[word], exponents[i]);
                const Piece lower = unpack_codes<USUAL>(codes[i + 1].word[word], exponents[i + 1]);
                BT_UNROLL
                for (int group = 0; group < GROUPS; group++)
                    multiply_pieces(sums[tile][group], upper, lower, interleave(x[group][word]));
            }
        }
    }

    BT_DEVICE void multiply(const uint8_t *from, int stride)
    {
        uint32_t exponents[2 * TILES], greatest = 0;
        BT_UNROLL
        for (int i = 0; i < 2 * TILES; i++) {
            exponents[i] = from[8 * i * stride];
            greatest = max(greatest, exponents[i]);
        }
        if (__all_sync(ALL_LANES, greatest <= USUAL_EXPONENTS))
            multiply<true>(exponents);
        else
            multiply<false>(exponents);
    }
};

/* Adds up the warps' layers, and then the cluster's blocks', each in a fixed order. */
template <typename Sums>
BT_DEVICE void add_up(const bt_gemm_args &p, Sums *layers, Share share)
{
    const int count = p.m * Sums::PAIRS, warps = blockDim.x / WARP;
    const auto store = [&](int i, float2 sums) {
        if (const int column = i % Sums::PAIRS * 2; column < share.rows)
            finish(p, i / Sums::PAIRS, share.first + column, sums);
    };
    for (int i = threadIdx.x; i < count; i += blockDim.x) {
        const float2 sums = layers->total(i, warps);
        if (gridDim.y == 1)
            store(i, sums);
        else
            layers->pair(i) = sums;
    }
#if __CUDA_ARCH__ >= 900
    if (gridDim.y == 1)
        return;
    const auto cluster = cooperative_groups::this_cluster();
    cluster.sync();
    for (int i = blockIdx.y * blockDim.x + threadIdx.x; i < count; i += gridDim.y * blockDim.x) {
        float2 sums = {};
#pragma unroll 4
        for (int block = 0; block < gridDim.y; block++) {
            const float2 part = *cluster.map_shared_rank(&layers->pair(i), block);
            sums.x += part.x, sums.y += part.y;
        }
        store(i, sums);
    }
    /* The others' reads have returned once they arrive, so no fence is needed. */
    asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
#endif
}

/* In words, and odd so that the rows lie in different banks. */
__host__ __device__ int exponent_pitch(int steps)
{
    return steps | 1;
}

/* The grid is [shares of the weights' rows, shares of k]. */
template <int TILES, int GROUPS>
__global__ __launch_bounds__(THREADS, RESIDENT_BLOCKS) void mxfp4_kernel(
    const __grid_constant__ bt_gemm_args p, const uint32_t *exponents)
{
    extern __shared__ uint4 memory[];
    const Share share = share_of(p.n);
    const int all = p.k / STEP, begin = all * blockIdx.y / gridDim.y;
    const int steps = all * (blockIdx.y + 1) / gridDim.y - begin, pitch = exponent_pitch(steps);
    const int warps = blockDim.x / WARP, warp = threadIdx.x / WARP;
    const int line = threadIdx.x % WARP / 4, quarter = threadIdx.x % 4;

    uint32_t *staged = reinterpret_cast<uint32_t *>(memory);
    exponents += share.first * all + begin;
    for (int step = threadIdx.x % WARP; step < steps; step += WARP)
        for (int row = warp; row < TILES * TILE_ROWS; row += warps)
            copy_word(&staged[row * pitch + step], exponents + (row * all + step),
                      row < share.rows);
    commit_copies();

    const int block = 4 * (line * all + begin + warp) + quarter;
    const uint4 *codes = static_cast<const uint4 *>(p.b.data) + share.first * all * 4 + block;
    const uint4 *x = static_cast<const uint4 *>(p.a.data) + 4 * block;
    Lane<TILES, GROUPS> lane;
    lane.load_weights(codes, 4 * all, share.rows - line);
    await_inputs();
    lane.load_x(x, 16 * all, p.m - line);
    await_copies<0>();
    __syncthreads();
    for (int step = warp;;) {
        lane.multiply(reinterpret_cast<uint8_t *>(&staged[line * pitch + step]) + quarter,
                      4 * pitch);
        if ((step += warps) >= steps)
            break;
        lane.load_weights(codes += 4 * warps, 4 * all, share.rows - line);
        lane.load_x(x += 16 * warps, 16 * all, p.m - line);
    }

    auto *layers = reinterpret_cast<Layer<GROUPS, TILES * TILE_ROWS> *>(memory);
    __syncthreads();
    layers[warp].write(lane.sums, line);
    __syncthreads();
    add_up(p, layers, share);
}

template <int TILES, int GROUPS>
bt_fault start(const bt_gemm_args &p, const uint8_t *exponents, dim3 grid, const bt_launch *launch)
{
    const int least = p.k / STEP / grid.y, most = bt_ceil_div(p.k / STEP, grid.y);
    const int warps = bt_least(bt_ceil_div(most, bt_ceil_div(most, WARPS)), least);
    const size_t bytes = std::max(warps * sizeof(Layer<GROUPS, TILES * TILE_ROWS>),
                                  TILES * TILE_ROWS * exponent_pitch(most) * sizeof(uint32_t));
    BT_PASS_FAULT(allow_shared_bytes(mxfp4_kernel<TILES, GROUPS>, bytes));
    launch_clusters_early(mxfp4_kernel<TILES, GROUPS>, grid, dim3(1, grid.y), warps * WARP, bytes,
                          launch, p, reinterpret_cast<const uint32_t *>(exponents));
    return launch_fault();
}

template <int GROUPS>
bt_fault start_fitting(const bt_gemm_args &p, const uint8_t *exponents, const bt_launch *launch)
{
    const int64_t slots = RESIDENT_BLOCKS * launch->workers, pairs = (p.n + 1) / 2;
    const int64_t least = bt_ceil_div(p.n, MOST_TILES * TILE_ROWS);
    /* Larger clusters measured slower when launched early. */
    const int splits =
        runs_hopper_code(launch) && 2 * least <= slots && 2 * WARPS <= p.k / STEP ? 2 : 1;
    const int64_t shares = bt_least(bt_round_up(least * splits, slots) / splits, pairs);
    const int64_t tiles = bt_ceil_div(2 * bt_ceil_div(pairs, shares), TILE_ROWS);
    const dim3 grid(shares, splits);
    return tiles == 1   ? start<1, GROUPS>(p, exponents, grid, launch)
           : tiles == 2 ? start<2, GROUPS>(p, exponents, grid, launch)
                        : start<MOST_TILES, GROUPS>(p, exponents, grid, launch);
}

} // namespace

bt_fault multiply_mxfp4(const bt_gemm_args &matmul, const uint8_t *exponents,
                        const bt_launch *launch)
{
    return (matmul.m <= 8 ? start_fitting<1> : start_fitting<2>)(matmul, exponents, launch);
}

} // namespace bt::skinny
