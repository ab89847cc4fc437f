/* What the delta rule's kernels leave one another, and the matmuls that they share. A record in the
 * workspace is an image of shared memory, and moves in one bulk copy. */
#ifndef BT_KERNELS_CUDA_SM90_DELTA_RULE_RECORDS_CUH
#define BT_KERNELS_CUDA_SM90_DELTA_RULE_RECORDS_CUH

#include "kernels/cuda/sm90/attention/epilogue_staging.cuh"
#include "kernels/cuda/sm90/attention/matmuls.cuh"
#include "kernels/cuda/vector.cuh"

namespace bt::sm90::delta_rule
{

using namespace bt::sm90::attention;

constexpr int CHUNK = TOKENS, WIDTH = 128; /* narrower heads are padded with zeros */
constexpr int HALVES = WIDTH / TOKENS;

using Rows = Tile<bf16, WIDTH>;
using Square = Tile<bf16, CHUNK>;
using SquareOperand = Fragments<bf16, CHUNK>;

/* A value head's factors for each token of a chunk. The tensor cores read q and k as they are, so
 * their normalisation is among these. */
struct alignas(16) Gates {
    float log_decay[CHUNK]; /* summed from the chunk's start, in base 2 */
    int document[CHUNK];    /* its first token, or -1 if that is before the chunk */
    float beta[CHUNK], from_start[CHUNK], to_end[CHUNK]; /* the last two are a and b */
    float normalisers[2][CHUNK];                         /* of q, with its scale, and of k */
    float query_from_start[CHUNK], key_from_start[CHUNK], key_to_end[CHUNK]; /* products of those */
};

/* What needs no state. */
struct Prepared {
    Square t_transposed, p;
    Gates gates;
};

/* What a scan finds for a chunk: S and U, or the gradients of the next S and of T's operand. */
struct Scanned {
    Rows state_transposed[HALVES], values;
};

/* A line is one key head of one sample. A record is of one of its chunks and value heads. */
struct Parameters {
    CUtensorMap q, k, v, out, dq, dk; /* backward, `out` is d_out */
    bt_delta_rule_backward_args args;
    int chunks, first_line;
    Prepared *prepared;
    Scanned *scanned[2]; /* of the states, and of their gradients */

    BT_DEVICE Head head_of(int line, int member) const
    {
        const int heads = args.forward.heads;
        return {(first_line + line) / heads, (first_line + line) % heads, member};
    }

    BT_DEVICE int record_of(int line, int chunk, int member) const
    {
        return (line * chunks + chunk) * int(args.forward.group) + member;
    }

    BT_DEVICE int64_t gate_index(Head head, int token) const
    {
        const bt_delta_rule_args &a = args.forward;
        return ((head.sample * a.sequence + token) * a.heads + head.head) * a.group + head.member;
    }
};

template <typename Storage>
BT_DEVICE Storage &shared_storage()
{
    extern __shared__ __align__(TILE_ALIGNMENT) char aligned_bytes[];
    return *reinterpret_cast<Storage *>(aligned_bytes);
}

template <typename T>
BT_DEVICE void store_object(void *to, const T &from)
{
    asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2;" ::"l"(to),
                 "r"(shared_address(&from)), "n"(sizeof(T))
                 : "memory");
}

/* Calls visit(index, row, column, factor) with the factor of each element's column. */
template <typename Visit>
BT_DEVICE void each_with(const float (&factors)[CHUNK], Visit visit)
{
    Sums<CHUNK>::each([&](int i, int row, int column) {
        const float2 pair =
            reinterpret_cast<const float2 *>(factors)[(thread_column() + column) / 2];
        visit(i, row, thread_column() + column, column % 2 ? pair.y : pair.x);
    });
}

BT_DEVICE void scale_columns(Sums<CHUNK> &x, const float (&factors)[CHUNK])
{
    each_with(factors, [&](int i, int, int, float factor) { x[i] *= factor; });
}

template <int COLUMNS>
BT_DEVICE Fragments<bf16, COLUMNS> rounded(Sums<COLUMNS> &x)
{
    Fragments<bf16, COLUMNS> operand;
    operand.round(x);
    return operand;
}

/* Element i of the Sums that it could have been rounded from. */
template <int COLUMNS>
BT_DEVICE float element_of(const Fragments<bf16, COLUMNS> &x, int i)
{
    const float2 pair = unpack_bf16(x.slice(i / 8).word[i / 2 % 4]);
    return i % 2 ? pair.y : pair.x;
}

/* The place that a lane names to ldmatrix or stmatrix for a slice of a panel, or of its transpose.
 */
template <bool TRANSPOSED>
BT_DEVICE const void *matrix_row(const char *panel, int slice)
{
    const int lane = threadIdx.x % WARP;
    return panel + (TRANSPOSED ? swizzled_offset(16 * slice + lane / 16 * 8 + lane % 8,
                                                 warp_row() / 8 + lane / 8 % 2)
                               : swizzled_offset(warp_row() + lane % 16, 2 * slice + lane / 16));
}

template <bool TRANSPOSED>
BT_DEVICE SquareOperand load_panel(const char *panel)
{
    SquareOperand x;
    BT_UNROLL
    for (int i = 0; i < x.SLICES; i++)
        x.slices[i] = load_matrices<TRANSPOSED>(matrix_row<TRANSPOSED>(panel, i));
    return x;
}

template <bool TRANSPOSED>
BT_DEVICE void store_panel(char *panel, const Words<4> *slices)
{
    BT_UNROLL
    for (int i = 0; i < SquareOperand::SLICES; i++) {
        const uint32_t row = shared_address(matrix_row<TRANSPOSED>(panel, i)), *x = slices[i].word;
        if constexpr (TRANSPOSED)
            asm volatile(
                "stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row),
                "r"(x[0]), "r"(x[1]), "r"(x[2]), "r"(x[3])
                : "memory");
        else
            asm volatile(
                "stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row),
                "r"(x[0]), "r"(x[1]), "r"(x[2]), "r"(x[3])
                : "memory");
    }
}

/* Runs the wgmmas that `issue` starts, to their end. */
template <int COLUMNS, int DEPTH, typename Issue>
BT_DEVICE void complete(Sums<COLUMNS> &sums, Fragments<bf16, DEPTH> &a, Issue issue)
{
    a.pin();
    sums.pin();
    wgmma_fence();
    issue();
    wgmma_commit();
    wgmma_wait<0>();
    sums.pin();
    a.pin();
}

/* sums += a b */
template <int COLUMNS>
BT_DEVICE void add_matmul(Sums<COLUMNS> &sums, SquareOperand a, const Tile<bf16, COLUMNS> &b)
{
    complete(sums, a, [&] { start_mix(sums, a, b); });
}

/* sums += a b^T */
template <int DEPTH>
BT_DEVICE void add_matmul_transposed(Sums<CHUNK> &sums, Fragments<bf16, DEPTH> a,
                                     const Tile<bf16, DEPTH> &b)
{
    complete(sums, a, [&] {
        BT_UNROLL
        for (int i = 0; i < a.SLICES; i++)
            multiply<bf16, true, false>(sums, a.slice(i), b.across(i));
    });
}

/* a b^T: the dot products of two chunks' rows. */
BT_DEVICE Sums<CHUNK> dot_products(const Rows &a, const Rows &b)
{
    Sums<CHUNK> sums;
    wgmma_fence();
    start_scores(sums, InPlace<bf16, WIDTH>{&a}, b);
    wgmma_wait<0>();
    sums.pin();
    return sums;
}

/* Multiplies the elements of x by D, with zeros on the diagonal too if `strictly`. */
BT_DEVICE void decay(Sums<CHUNK> &x, const Gates &gates, bool strictly)
{
    const float own[] = {gates.log_decay[thread_row(0)], gates.log_decay[thread_row(1)]};
    const int first[] = {gates.document[thread_row(0)], gates.document[thread_row(1)]};
    each_with(gates.log_decay, [&](int i, int row, int column, float earlier) {
        const bool joined = column >= first[row] && column <= thread_row(row) - strictly;
        x[i] = joined ? x[i] * fast_exp2(own[row] - earlier) : 0.0f;
    });
}

} // namespace bt::sm90::delta_rule

#endif
