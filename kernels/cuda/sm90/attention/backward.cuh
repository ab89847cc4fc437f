/* What the two backward passes share. Each computes the scores anew: seven products in place of
 * five, but no fp32 sums of dq pass through memory, and no block waits for another. */
#ifndef BT_KERNELS_CUDA_SM90_ATTENTION_BACKWARD_CUH
#define BT_KERNELS_CUDA_SM90_ATTENTION_BACKWARD_CUH

#include "kernels/cuda/sm90/attention/queries.cuh"

extern "C" {
#include "kernels/attention_workspace.h"
}

namespace bt::sm90::attention
{

/* What the pass for dq leaves in the workspace about 64 queries, for the pass for dk and dv. */
template <bool EXTRAS>
struct QueryNotes {
    struct alignas(16) Pair {
        float log_sums[2]; /* in base 2; infinite past the sequence, so that weights are zero */
        float deltas[2];   /* out . d_out: the mean of the weights' gradients */
    } pairs[TOKENS / 2];
};

template <>
struct QueryNotes<true> : QueryNotes<false> {
    QueryExtras extras[TOKENS];
};

static_assert(TOKENS == BT_CUDA_ATTENTION_QUERIES &&
              sizeof(QueryNotes<false>) == BT_CUDA_ATTENTION_NOTE_BYTES &&
              sizeof(QueryNotes<true>) == BT_CUDA_ATTENTION_EXTRA_NOTE_BYTES);

struct BackwardParameters {
    CUtensorMap q, k, v, out, d_out;
    bt_attention_args args;
    bt_heads dq, dk, dv;
    void *workspace;

    template <bool EXTRAS>
    BT_DEVICE QueryNotes<EXTRAS> *notes(Head head, int query) const
    {
        const int index =
            (head.sample * int(args.heads) + head.head) * int(args.group) + head.member;
        const int blocks = (int(args.sequence) + TOKENS - 1) / TOKENS;
        return static_cast<QueryNotes<EXTRAS> *>(workspace) + (index * blocks + query / TOKENS);
    }
};

inline bt_fault describe(BackwardParameters &parameters, const bt_attention_backward_args &backward,
                         const bt_launch *launch)
{
    const bt_attention_args &args = parameters.args = backward.forward;
    parameters.dq = backward.dq;
    parameters.dk = backward.dk;
    parameters.dv = backward.dv;
    parameters.workspace = launch->workspace;
    BT_PASS_FAULT(map_heads(&parameters.q, args, args.q, args.group));
    BT_PASS_FAULT(map_heads(&parameters.k, args, args.k, 1));
    BT_PASS_FAULT(map_heads(&parameters.v, args, args.v, 1));
    BT_PASS_FAULT(map_heads(&parameters.out, args, dense_heads(args, args.out), args.group));
    return map_heads(&parameters.d_out, args, dense_heads(args, backward.d_out), args.group);
}

} // namespace bt::sm90::attention

#endif
