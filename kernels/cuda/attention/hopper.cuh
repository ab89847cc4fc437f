/* When attention goes to the Hopper kernels in sm90/, and their entry points. */
#ifndef BT_KERNELS_CUDA_ATTENTION_HOPPER_CUH
#define BT_KERNELS_CUDA_ATTENTION_HOPPER_CUH

#include "kernels/cuda/common.cuh"

namespace bt::sm90::attention
{

constexpr int PREFILL_TOKENS_MAX = 1 << 16;

/* TMA moves whole, aligned pieces of 16 bytes. */
inline bool copyable(const bt_heads &heads)
{
    return aligned(heads.data) && heads.token_stride % 8 == 0 && heads.head_stride % 8 == 0;
}

/* The persistent kernels have no registers to spare for these. */
inline bool needs_wide_kernels(const bt_attention_args &args)
{
    return args.width > 128 || args.soft_cap > 0;
}

inline bool serves(const bt_attention_args &args, const bt_launch *launch)
{
    const bool fits = needs_wide_kernels(args)
                          ? args.type == BT_REAL_BF16 && args.dropout.rate == 0
                          : args.type == BT_REAL_BF16 || (args.tf32 && args.width <= 64);
    return launch->hopper && fits && (args.width | args.value_width) % 8 == 0 && args.scale > 0 &&
           copyable(args.q) && copyable(args.k) && copyable(args.v) && aligned(args.out);
}

inline bool serves(const bt_attention_backward_args &args, const bt_launch *launch)
{
    return serves(args.forward, launch) && copyable(args.dq) && copyable(args.dk) &&
           copyable(args.dv) && aligned(args.d_out);
}

/* The epilogues rotate halves of their own width. */
inline bool serves(const bt_attention_rope_backward_args &args, const bt_launch *launch)
{
    const bt_attention_args &forward = args.attention.forward;
    const bt_rope_args &rope = args.rope;
    return serves(args.attention, launch) && !needs_wide_kernels(forward) &&
           rope.type == BT_REAL_BF16 &&
           (rope.width == 64 || rope.width == 96 || rope.width == 128) &&
           rope.rotary_width == rope.width && !rope.interleaved && rope.inverse &&
           rope.rotated == forward.group + 1;
}

/* A step of few tokens is mostly decoding, which two more launches a layer would slow. */
inline bool prefills(const bt_paged_attention_args &args, const bt_launch *launch)
{
    return launch->hopper && args.tokens > 128 && args.tokens <= PREFILL_TOKENS_MAX &&
           args.type == BT_REAL_BF16 && (args.width | args.value_width) % 8 == 0 &&
           args.scale > 0 && copyable(args.q) && aligned(args.cache, args.out);
}

/* Attends for the tokens that are in chunks, whose keys and values are in the cache by then. */
bt_fault prefill(const bt_paged_attention_args &args, const bt_launch *launch);
bt_fault forward(const bt_attention_args &args, const bt_launch *launch);
bt_fault backward(const bt_attention_backward_args &args, const bt_launch *launch,
                  const bt_rope_args *rope = nullptr);

} // namespace bt::sm90::attention

#endif
