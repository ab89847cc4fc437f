/* A consumer warpgroup, which issues the wgmmas. The tensor cores wait while it drains its
 * accumulators, so it only adds the bias, rounds, and stages them for the epilogue's warps. Shared
 * memory has room for one piece, so the last piece waits in registers while the next tile begins.
 */
#ifndef BT_KERNELS_CUDA_SM90_GEMM_MULTIPLY_CUH
#define BT_KERNELS_CUDA_SM90_GEMM_MULTIPLY_CUH

#include "kernels/cuda/sm90/gemm/a_sums.cuh"
#include "kernels/cuda/sm90/gemm/mma.cuh"

namespace bt::sm90::gemm
{

/* Four 8 x 8 matrices of bf16. Each lane gives the place of one of their rows. */
BT_DEVICE void store_matrices(void *row, const uint32_t *words)
{
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(
                     shared_address(row)),
                 "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3])
                 : "memory");
}

template <typename V>
struct Consumer {
    using Out = typename V::Out;
    static constexpr int WORDS = 2 * PIECE_VECTORS; /* a thread's share of a piece */
    static constexpr bool HOLDS = !V::TF32X3;       /* whether it has registers for one */

    const Problem &problem;
    Shared &shared;
    const int group;
    const uint32_t lane = threadIdx.x % WARP, thread = threadIdx.x % WARPGROUP;
    const float scale = scale_of<V>(problem);
    Ring<STAGES> ring = {};
    uint32_t piece_parity = 1;
    bool holding = false;
    Mma<V> mma = {};
    uint32_t words[WORDS] = {};

    BT_DEVICE void run()
    {
        int blocks = blocks_of(0);
        for (uint32_t index = 0; blocks > 0; index++) {
            const Work &work = shared.works[index % WORK_QUEUE];
            ASums<V> a_sums(problem, work);
            uint32_t last_stage = multiply(blocks, a_sums);
            /* All that does not need the sums is done while the last wgmmas run. */
            a_sums.finish(problem, work);
            blocks = blocks_of(index + 1);
            if (holding)
                stage_piece();
            shared.piece_empty[group].wait(piece_parity);
            mma.finish();
            release(last_stage);
            if (problem.args.bias)
                add_bias(shared.bias[index % 2]);
            stage_tile();
        }
        if (holding)
            stage_piece();
    }

    /* The shuffle tells the compiler that the whole warp loops alike. */
    BT_DEVICE int blocks_of(uint32_t index) const
    {
        const Work &work = shared.works[index % WORK_QUEUE];
        return __shfl_sync(ALL_LANES, work.end - work.begin, 0);
    }

    /* Returns the stage that the last wgmmas are still reading. */
    BT_DEVICE uint32_t multiply(int blocks, ASums<V> &a_sums)
    {
        uint32_t previous = 0;
        for (int block = 0; block < blocks; block++, ring.advance()) {
            shared.stage_full[ring.stage].wait(ring.parity);
            const Stage &stage = shared.stages[ring.stage];
            mma.start(stage.a + group * CONSUMER_ROWS * ROW_BYTES, stage, block > 0);
            wgmma_wait<1>();
            if (block > 0)
                release(previous);
            previous = ring.stage;
            a_sums.add(stage);
            if (holding && __all_sync(ALL_LANES, shared.piece_empty[group].ended(piece_parity)))
                write_piece();
        }
        return previous;
    }

    /* Both blocks write into a stage, so both must hear that it is free. */
    BT_DEVICE void release(uint32_t stage)
    {
        __syncwarp();
        if (lane < CLUSTER)
            shared.stage_empty[stage].arrive_in(lane);
    }

    /* Without a bias, scaling is left to the epilogue. */
    BT_DEVICE void add_bias(const float *biases)
    {
        BT_UNROLL
        for (int pair = 0; pair < V::COLUMNS / 4; pair++) {
            float2 bias = reinterpret_cast<const float2 *>(biases)[pair / 2 * 4 + lane % 4];
            mma.sums[2 * pair] = fmaf(mma.sums[2 * pair], scale, bias.x);
            mma.sums[2 * pair + 1] = fmaf(mma.sums[2 * pair + 1], scale, bias.y);
        }
    }

    BT_DEVICE void stage_tile()
    {
        BT_UNROLL
        for (int piece = 0; piece < PIECES<V>; piece++) {
            round_piece(piece);
            if (piece == 0)
                write_piece();
            else if (piece + 1 < PIECES<V> || !HOLDS)
                stage_piece();
        }
        holding = HOLDS;
    }

    BT_DEVICE void round_piece(int piece)
    {
        constexpr int PAIRS = PIECE_COLUMNS<Out> / 4;
        BT_UNROLL
        for (int i = 0; i < PAIRS; i++) {
            int pair = piece * PAIRS + i;
            float2 r = {mma.sums[2 * pair], mma.sums[2 * pair + 1]};
            if constexpr (std::is_same_v<Out, bf16>) {
                words[i] = pack_bf16(r.x, r.y);
            } else {
                /* The compiler would put a plain copy off until the sums are in use again. */
                if (HOLDS && piece + 1 == PIECES<V>)
                    r = {r.x + 0.0f, r.y + 0.0f};
                words[2 * i] = __float_as_uint(r.x);
                words[2 * i + 1] = __float_as_uint(r.y);
            }
        }
    }

    BT_DEVICE void stage_piece()
    {
        shared.piece_empty[group].wait(piece_parity);
        write_piece();
    }

    BT_DEVICE void write_piece()
    {
        Piece &piece = shared.pieces[group];
        BT_UNROLL
        for (int vector = 0; vector < PIECE_VECTORS; vector += 2) {
            const uint32_t *w = words + 2 * vector;
            if constexpr (std::is_same_v<Out, bf16>) {
                uint32_t offset = Piece::offset<Out>(thread / WARP * 16 + lane % 16, lane / 16);
                store_matrices(piece.at(offset, vector), w);
            } else {
                BT_UNROLL
                for (int lower = 0; lower < 2; lower++) {
                    void *place =
                        piece.at(Piece::offset<Out>(own_row<V>(lower), lane % 4 / 2), vector);
                    static_cast<uint2 *>(place)[lane % 2] = {w[2 * lower], w[2 * lower + 1]};
                }
            }
        }
        shared.piece_full[group].arrive();
        piece_parity ^= 1;
        holding = false;
    }
};

} // namespace bt::sm90::gemm

#endif
