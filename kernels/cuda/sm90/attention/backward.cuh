/* What the passes of FlashAttention's backward share. No fp32 sums of dq pass through memory, and
 * no block waits for another. Either the pass for dq and that for dk and dv each compute the
 * scores, which makes seven matmuls in place of five; or one pass stores dS for the rest
 * (stored_ds.cuh). */
#ifndef BT_KERNELS_CUDA_SM90_ATTENTION_BACKWARD_CUH
#define BT_KERNELS_CUDA_SM90_ATTENTION_BACKWARD_CUH

#include "kernels/cuda/sm90/attention/inverse_rope.cuh"
#include "kernels/cuda/sm90/attention/queries.cuh"

extern "C" {
#include "kernels/attention_workspace.h"
}

namespace bt::sm90::attention
{

/* Where a block of queries has its tiles of stored dS. */
struct alignas(16) DsRow {
    int first;    /* among the tiles of its wave */
    int diagonal; /* the block of keys of that tile */
};

/* The logsumexp and delta of 64 queries, which the first pass leaves in the workspace. */
template <bool EXTRAS>
struct alignas(16) QueryStats {
    DsRow ds_row;
    float logsumexp[TOKENS]; /* in base 2; infinite past the sequence, so that weights are zero */
    float deltas[TOKENS];    /* out . d_out, less the gradient of the logsumexp */

    /* The order lets a thread read four of its queries at once. */
    static BT_DEVICE int place_of(int query)
    {
        return query / 16 * 16 + query % 8 / 2 * 4 + query % 16 / 8 * 2 + query % 2;
    }
};

/* A statistic for each of a thread's columns of scores. */
struct ColumnStats {
    float value[TOKENS / QUAD];

    BT_DEVICE void load(const float (&stats)[TOKENS])
    {
#pragma unroll
        for (int i = 0; i < TOKENS / QUAD; i += 4)
            asm volatile("ld.shared.v4.f32 {%0, %1, %2, %3}, [%4];"
                         : "=f"(value[i]), "=f"(value[i + 1]), "=f"(value[i + 2]),
                           "=f"(value[i + 3])
                         : "r"(shared_address(stats + QUAD * i + 2 * thread_column()))
                         : "memory");
    }

    BT_DEVICE float operator[](int column) const
    {
        return value[column / 8 * 2 + column % 2];
    }
};

template <>
struct QueryStats<true> : QueryStats<false> {
    QueryExtras extras[TOKENS];
};

static_assert(TOKENS == BT_CUDA_ATTENTION_QUERIES &&
              sizeof(QueryStats<false>) == BT_CUDA_ATTENTION_STATS_BYTES &&
              sizeof(QueryStats<true>) == BT_CUDA_ATTENTION_EXTRA_STATS_BYTES);

/* A tile of dS, keys by queries, as a warpgroup's Fragments: a thread's slices lie a warpgroup
 * apart. So it is written and read in whole vectors, with no shuffle. */
struct DsTile {
    uint4 slices[TOKENS / 16][WARPGROUP];
};

static_assert(sizeof(DsTile) == BT_CUDA_ATTENTION_TILE_BYTES);

struct BackwardParameters {
    CUtensorMap q, k, v, out, d_out, dq, dk, dv;
    bt_attention_args args;
    InverseRope rope;
    const void *d_out_data;
    const float *d_logsumexp;
    void *workspace;
    int splits, members; /* of a GQA group among the blocks for dk and dv, and the heads in each */
    bt_stored_ds ds;
    DsTile *ds_tiles;
    int first_head, heads; /* the KV heads of this wave, counted over the batch */

    /* `index` counts [batch, heads, group]. */
    BT_DEVICE DsRow ds_row(int index, int query) const
    {
        return {index % (ds.wave_heads * int(args.group)) * ds.tiles +
                    int(bt_stored_ds_row(&ds, query / TOKENS)),
                ds.diagonal + query / TOKENS};
    }

    /* A tile outside the band is masked whole, and has no place. */
    BT_DEVICE DsTile *ds_tile(DsRow row, int key) const
    {
        const int distance = row.diagonal - key / TOKENS;
        return unsigned(distance) < unsigned(ds.band) ? ds_tiles + (row.first + distance) : nullptr;
    }

    BT_DEVICE void store_ds(const Fragments<bf16, TOKENS> &ds_of_keys, DsRow row, int key) const
    {
        DsTile *tile = ds_tile(row, key);
#pragma unroll
        for (int i = 0; i < ds_of_keys.SLICES && tile; i++) {
            const uint32_t *x = ds_of_keys.slice(i).word;
            __stcs(&tile->slices[i][threadIdx.x % WARPGROUP], uint4{x[0], x[1], x[2], x[3]});
        }
    }

    template <bool EXTRAS>
    BT_DEVICE QueryStats<EXTRAS> *stats(int index, int query) const
    {
        const int blocks = (int(args.sequence) + TOKENS - 1) / TOKENS;
        return static_cast<QueryStats<EXTRAS> *>(workspace) + (index * blocks + query / TOKENS);
    }
};

/* For each key and KV head: dk's partial sums, [splits, width], then dv's in as much room. */
inline bt_heads partial_gradients(const bt_attention_backward_args &backward, int splits,
                                  const bt_launch *launch)
{
    const bt_attention_args &args = backward.forward;
    const int64_t head_stride = 2 * splits * args.width;
    return {static_cast<char *>(launch->workspace) + bt_cuda_attention_stats_bytes(&backward),
            args.heads * head_stride, head_stride};
}

inline bt_fault describe(BackwardParameters &parameters, const bt_attention_backward_args &backward,
                         const bt_launch *launch)
{
    const bt_attention_args &args = parameters.args = backward.forward;
    parameters.workspace = launch->workspace;
    parameters.rope = {};
    parameters.d_out_data = backward.d_out;
    parameters.d_logsumexp = backward.d_logsumexp;
    const int splits = parameters.splits = bt_cuda_attention_splits(&args);
    parameters.members = args.group / splits;
    parameters.ds = bt_cuda_attention_stored_ds(&args);
    parameters.ds_tiles = reinterpret_cast<DsTile *>(static_cast<char *>(launch->workspace) +
                                                     bt_cuda_attention_stored_ds_offset(&backward));
    parameters.first_head = 0;
    parameters.heads = args.batch * args.heads;
    bt_heads dk = backward.dk, dv = backward.dv;
    if (splits > 1) {
        dk = dv = partial_gradients(backward, splits, launch);
        dv.data = static_cast<bf16 *>(dk.data) + splits * args.width;
    }
    BT_PASS_FAULT(
        map_heads(&parameters.dq, args, bt_like_q(&args, backward.dq), args.group, Use::RESULT));
    BT_PASS_FAULT(map_heads(&parameters.dk, args, bt_like_k(&args, dk), splits, Use::RESULT));
    BT_PASS_FAULT(map_heads(&parameters.dv, args, bt_like_v(&args, dv), splits, Use::RESULT));
    BT_PASS_FAULT(map_heads(&parameters.q, args, bt_like_q(&args, args.q), args.group));
    BT_PASS_FAULT(map_heads(&parameters.k, args, bt_like_k(&args, args.k), 1));
    BT_PASS_FAULT(map_heads(&parameters.v, args, bt_like_v(&args, args.v), 1));
    BT_PASS_FAULT(map_heads(&parameters.out, args, bt_like_out(&args, args.out), args.group));
    return map_heads(&parameters.d_out, args, bt_like_out(&args, backward.d_out), args.group);
}

} // namespace bt::sm90::attention

#endif
