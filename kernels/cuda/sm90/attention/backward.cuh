/* What the two passes of FlashAttention's backward share. Each computes the scores anew: seven
 * matmuls in place of five, but no fp32 sums of dq pass through memory, and no block waits for
 * another. */
#ifndef BT_KERNELS_CUDA_SM90_ATTENTION_BACKWARD_CUH
#define BT_KERNELS_CUDA_SM90_ATTENTION_BACKWARD_CUH

#include "kernels/cuda/sm90/attention/queries.cuh"

extern "C" {
#include "kernels/attention_workspace.h"
}

namespace bt::sm90::attention
{

/* The logsumexp and delta of 64 queries, which the pass for dq leaves in the workspace for the pass
 * for dk and dv. */
template <bool EXTRAS>
struct alignas(16) QueryStats {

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

struct BackwardParameters {
    CUtensorMap q, k, v, out, d_out, dq, dk, dv;
    bt_attention_args args;
    const void *d_out_data;
    const float *d_logsumexp;
    void *workspace;
    int splits, members; /* of a GQA group among the blocks for dk and dv, and the heads in each */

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
    parameters.d_out_data = backward.d_out;
    parameters.d_logsumexp = backward.d_logsumexp;
    const int splits = parameters.splits = bt_cuda_attention_splits(&args);
    parameters.members = args.group / splits;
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
