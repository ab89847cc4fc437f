/* The plan that the three portable FlashAttention kernels share. A block keeps some tokens
 * resident, split among its warps, and streams the tokens that they meet past them, a step at a
 * time. */
#ifndef BT_KERNELS_CUDA_ATTENTION_WARP_CUH
#define BT_KERNELS_CUDA_ATTENTION_WARP_CUH

#include <algorithm>

#include "kernels/cuda/attention/math.cuh"
#include "kernels/cuda/attention/tile.cuh"

namespace bt::attention
{

/* A warp's 16 * STRIPS rows of sums. A lane holds two rows of each strip, and two adjacent
 * columns of each eight. */
template <int STRIPS, int COLUMNS>
struct Sums {
    float part[STRIPS][COLUMNS / 8][4] = {};

    __device__ float &operator()(int row, int column)
    {
        return part[row / 2][column / 2][row % 2 * 2 + column % 2];
    }

    /* Calls visit(row, column) for each of this lane's elements. */
    template <typename Visit>
    __device__ static void each(Visit visit)
    {
#pragma unroll
        for (int column = 0; column < COLUMNS / 4; column++)
#pragma unroll
            for (int row = 0; row < 2 * STRIPS; row++)
                visit(row, column);
    }
};

/* STEP_BYTES bounds a streamed tile, so that a kernel fits a gaming card's shared memory. */
template <typename Math, int WIDTH, int STEP_BYTES>
struct Warp {
    using T = typename Math::Element;
    static constexpr bool BF16 = sizeof(T) == 2;
    static constexpr int RESIDENT = 8192 / WIDTH;
    static constexpr int STEP = std::min<int>(STEP_BYTES / 256, STEP_BYTES / WIDTH / sizeof(T));
    /* The widest results do not fit in registers: two warps score the same rows, and halve them. */
    static constexpr int COLUMNS = std::min(WIDTH, 128), SHARERS = WIDTH / COLUMNS;
    static constexpr int ROWS = RESIDENT * SHARERS / (THREADS / 32), STRIPS = ROWS / 16;
    static constexpr int LANE_ROWS = 2 * STRIPS, LANE_STEP = STEP / 4;

    using Resident = Tile<T, RESIDENT, WIDTH>;
    using Streamed = Tile<T, STEP, WIDTH>;
    using Scores = Sums<STRIPS, STEP>;
    using Result = Sums<STRIPS, COLUMNS>;

    const int lane = threadIdx.x % 32;
    const int top = threadIdx.x / 32 / SHARERS * ROWS, left = threadIdx.x / 32 % SHARERS * COLUMNS;

    /* The resident token of a lane's row, and the streamed token of its column of scores. */
    __device__ int resident(int row) const
    {
        return top + row * 8 + lane / 4;
    }

    __device__ int streamed(int column) const
    {
        return column / 2 * 8 + lane % 4 * 2 + column % 2;
    }

    /* Each of the warp's resident rows times each streamed row. */
    __device__ Scores score(Resident &rows, Streamed &others) const
    {
        Scores scores;
#pragma unroll(WIDTH == 64 ? 4 : 1)
        for (int chunk = 0; chunk < Resident::CHUNKS; chunk += 4) {
            decltype(Math::prepare(Words<4>{})) a[STRIPS][2];
#pragma unroll
            for (int i = 0; i < 2 * STRIPS; i++)
                a[i / 2][i % 2] = Math::prepare(load_matrices<false>(
                    rows.chunk(top + i / 2 * 16 + lane % 16, chunk + i % 2 * 2 + lane / 16)));
#pragma unroll
            for (int j = 0; j < STEP / 8; j++) {
                const auto x =
                    load_matrices<false>(others.chunk(j * 8 + lane % 8, chunk + lane / 8));
#pragma unroll
                for (int half = 0; half < 2; half++) {
                    const auto b = Math::prepare(Words<2>{x.word[2 * half], x.word[2 * half + 1]});
#pragma unroll
                    for (int i = 0; i < STRIPS; i++)
                        Math::multiply_add(scores.part[i][j], a[i][half], b);
                }
            }
        }
        return scores;
    }

    /* Adds the streamed rows to the result, in the proportions of `weights`. */
    __device__ void mix(Result &result, const Scores &weights, Streamed &others) const
    {
        if constexpr (BF16)
            mix_pairs(result, weights, others);
        else
            mix_words(result, weights, others);
    }

    /* The whole block calls this. The rows pass through `staging` to leave in whole lines. */
    __device__ void store(Result &result, Resident &staging, const Rows<T> &rows, int first) const
    {
        __syncthreads();
        Result::each([&](int row, int column) {
            const int within =
                BF16 ? streamed(column)
                     : column / 8 * 32 + lane % 4 * 8 + column % 2 * 4 + column / 2 % 4;
            staging.at(resident(row), left + within) = T(result(row, column));
        });
        __syncthreads();
        staging.store(rows, first);
    }

  private:
    __device__ void mix_pairs(Result &result, const Scores &weights, Streamed &others) const
    {
#pragma unroll
        for (int k = 0; k < STEP / 16; k++) {
            Words<4> a[STRIPS];
#pragma unroll
            for (int i = 0; i < 4 * STRIPS; i++) {
                const float *pair = &weights.part[i / 4][2 * k + i % 4 / 2][i % 2 * 2];
                a[i / 4].word[i % 4] = pack_bf16(pair[0], pair[1]);
            }
#pragma unroll
            for (int j = 0; j < COLUMNS / 8; j += 2) {
                const auto x =
                    load_matrices<true>(others.chunk(k * 16 + lane % 16, left / 8 + j + lane / 16));
#pragma unroll
                for (int i = 0; i < STRIPS; i++) {
                    Math::multiply_add(result.part[i][j], a[i], {x.word[0], x.word[1]});
                    Math::multiply_add(result.part[i][j + 1], a[i], {x.word[2], x.word[3]});
                }
            }
        }
    }

    /* No instruction transposes words. Instead the contracted tokens are taken in the order in
     * which lanes hold the weights, and each 32 columns in the order that 16-byte loads give. */
    __device__ void mix_words(Result &result, const Scores &weights, Streamed &others) const
    {
#pragma unroll
        for (int k = 0; k < STEP / 8; k++) {
            decltype(Math::prepare(Words<4>{})) a[STRIPS];
#pragma unroll
            for (int i = 0; i < STRIPS; i++)
                a[i] = Math::prepare(as_left_operand(weights.part[i][k]));
#pragma unroll
            for (int j = 0; j < COLUMNS / 8; j += 4) {
                const int row = streamed(2 * k), chunk = left / 4 + 2 * j + lane / 4;
                const uint4 even = *reinterpret_cast<uint4 *>(others.chunk(row, chunk));
                const uint4 odd = *reinterpret_cast<uint4 *>(others.chunk(row + 1, chunk));
                const Words<2> x[] = {
                    {even.x, odd.x}, {even.y, odd.y}, {even.z, odd.z}, {even.w, odd.w}};
#pragma unroll
                for (int n = 0; n < 4; n++) {
                    const auto b = Math::prepare(x[n]);
#pragma unroll
                    for (int i = 0; i < STRIPS; i++)
                        Math::multiply_add(result.part[i][j + n], a[i], b);
                }
            }
        }
    }
};

} // namespace bt::attention

#endif
