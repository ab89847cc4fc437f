/* A warp's products over one stage. The weights are the tensor cores' left operand, so that x may
 * have as few as eight rows. A lane takes whole pieces: the order of k is free, as long as both
 * operands have the same. */
#ifndef BT_KERNELS_CUDA_THIN_MULTIPLY_CUH
#define BT_KERNELS_CUDA_THIN_MULTIPLY_CUH

#include "kernels/cuda/attention/math.cuh"
#include "kernels/cuda/thin/stage.cuh"

namespace bt::thin
{

using attention::Bf16Math;
using Piece = attention::Words<4>;

BT_DEVICE Piece read_piece(const uint4 &from)
{
    const uint4 x = from;
    return {x.x, x.y, x.z, x.w};
}

BT_DEVICE uint32_t times(uint32_t pair, uint32_t factors)
{
    uint32_t product;
    asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(product) : "r"(pair), "r"(factors), "r"(0x80008000));
    return product;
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

template <typename S>
struct Warp {
    static constexpr int LANE_ROWS = 2 * S::WARP_TILES;

    /* A lane has weight rows `top` and every eighth after it, and sums for x's rows 2 * `quarter`
     * and the next in each group. */
    const int line = threadIdx.x % WARP / 4, quarter = threadIdx.x % 4;
    const int layer = threadIdx.x / WARP / S::ROW_WARPS;
    const int top = threadIdx.x / WARP % S::ROW_WARPS * S::WARP_TILES * TILE_ROWS + line;
    float sums[S::WARP_TILES][S::GROUPS][4] = {};

    BT_DEVICE void multiply(const typename S::Stage &stage)
    {
        BT_UNROLL
        for (int step = 0; step < S::STEPS; step++) {
            const int piece = (layer * S::STEPS + step) * 4 + quarter;
            Piece weights[LANE_ROWS];
            BT_UNROLL
            for (int i = 0; i < LANE_ROWS; i++)
                weights[i] = read_piece(stage.weights[top + 8 * i][S::weight_place(line, piece)]);
            if constexpr (S::MXFP4)
                multiply_blocks(stage, weights, piece);
            else
                multiply_pieces(stage, weights, piece);
        }
    }

  private:
    BT_DEVICE void multiply_pieces(const typename S::Stage &stage,
                                   const Piece (&weights)[LANE_ROWS], int x_piece)
    {
        BT_UNROLL
        for (int group = 0; group < S::GROUPS; group++) {
            Piece x = read_piece(stage.x[8 * group + line][S::x_place(line, x_piece)]);
            x = S::MXFP4 ? interleave(x) : x;
            BT_UNROLL
            for (int i = 0; i < 4; i += 2) {
                BT_UNROLL
                for (int tile = 0; tile < S::WARP_TILES; tile++) {
                    const uint32_t *upper = weights[2 * tile].word,
                                   *lower = weights[2 * tile + 1].word;
                    Bf16Math::multiply_add(sums[tile][group],
                                           {upper[i], lower[i], upper[i + 1], lower[i + 1]},
                                           {x.word[i], x.word[i + 1]});
                }
            }
        }
    }

    template <bool USUAL>
    BT_DEVICE void multiply_codes(const typename S::Stage &stage, const Piece (&codes)[LANE_ROWS],
                                  const uint32_t (&exponents)[LANE_ROWS], int piece)
    {
        BT_UNROLL
        for (int word = 0; word < 4; word++) {
            Piece weights[LANE_ROWS];
            BT_UNROLL
            for (int i = 0; i < LANE_ROWS; i++)
                weights[i] = unpack_codes<USUAL>(codes[i].word[word], exponents[i]);
            multiply_pieces(stage, weights, 4 * piece + word);
        }
    }

    BT_DEVICE void multiply_blocks(const typename S::Stage &stage, const Piece (&codes)[LANE_ROWS],
                                   int piece)
    {
        uint32_t exponents[LANE_ROWS], greatest = 0;
        BT_UNROLL
        for (int i = 0; i < LANE_ROWS; i++) {
            exponents[i] = stage.exponents[top + 8 * i][piece];
            greatest = max(greatest, exponents[i]);
        }
        if (__all_sync(ALL_LANES, greatest <= USUAL_EXPONENTS))
            multiply_codes<true>(stage, codes, exponents, piece);
        else
            multiply_codes<false>(stage, codes, exponents, piece);
    }
};

} // namespace bt::thin

#endif
