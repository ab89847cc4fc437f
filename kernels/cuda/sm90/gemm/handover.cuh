/* How a consumer hands its tile to the epilogue's warps. The tensor cores wait while it drains its
 * accumulators, so it only rounds and stages them. Shared memory has room for one piece, so the
 * last piece waits in registers while the next tile begins. */
#ifndef BT_KERNELS_CUDA_SM90_GEMM_HANDOVER_CUH
#define BT_KERNELS_CUDA_SM90_GEMM_HANDOVER_CUH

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
struct Handover {
    using Out = typename V::Out;
    static constexpr int WORDS = 2 * PIECE_VECTORS; /* a thread's share of a piece */
    static constexpr bool HOLDS = !V::TF32X3;       /* whether it has registers for one */

    Shared &shared;
    const int group;
    const uint32_t lane = threadIdx.x % WARP, thread = threadIdx.x % WARPGROUP;
    uint32_t piece_parity = 1;
    bool holding = false;
    uint32_t words[WORDS] = {};

    BT_DEVICE Handover(const Problem &, Shared &memory, int warp)
        : shared(memory), group(warp / GROUP_WARPS)
    {
    }

    BT_DEVICE void advance(int, int)
    {
        if (holding && __all_sync(ALL_LANES, shared.piece_empty[group].ended(piece_parity)))
            write_piece();
    }

    BT_DEVICE void make_room(const Work &)
    {
        finish();
        shared.piece_empty[group].wait(piece_parity);
    }

    BT_DEVICE void take(const float (&sums)[V::COLUMNS / 2])
    {
        BT_UNROLL
        for (int piece = 0; piece < PIECES<V>; piece++) {
            round_piece(sums, piece);
            if (piece == 0)
                write_piece();
            else if (piece + 1 < PIECES<V> || !HOLDS)
                stage_piece();
        }
        holding = HOLDS;
    }

    BT_DEVICE void finish()
    {
        if (holding)
            stage_piece();
    }

  private:
    BT_DEVICE void round_piece(const float (&sums)[V::COLUMNS / 2], int piece)
    {
        constexpr int PAIRS = PIECE_COLUMNS<Out> / 4;
        BT_UNROLL
        for (int i = 0; i < PAIRS; i++) {
            int pair = piece * PAIRS + i;
            float2 r = {sums[2 * pair], sums[2 * pair + 1]};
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
