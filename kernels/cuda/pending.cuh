/* Faults for the features that only the CPU kernels have. */
#ifndef BT_KERNELS_CUDA_PENDING_CUH
#define BT_KERNELS_CUDA_PENDING_CUH

#include "kernels/cuda/common.cuh"

#define BT_REFUSE(condition, feature)                                                              \
    do {                                                                                           \
        if (condition)                                                                             \
            return "the GPU kernels lack " feature ": use the CPU";                                \
    } while (0)

namespace bt
{

template <typename Args>
bt_fault pending_softmax(const Args &args)
{
    BT_REFUSE(args.window, "sliding-window attention");
    BT_REFUSE(args.soft_cap > 0, "attention's soft cap");
    BT_REFUSE(args.sinks, "attention sinks");
    BT_REFUSE(args.value_width != args.width, "value heads narrower than key heads");
    return nullptr;
}

inline bt_fault pending_attention(const bt_attention_args &args)
{
    BT_REFUSE(args.key_sequence != args.sequence || args.query_offset, "a query offset");
    return pending_softmax(args);
}

inline bt_fault pending_rope(bt_rope_args args)
{
    BT_PASS_FAULT(bt_rope_resolve(&args));
    BT_REFUSE(args.rotary_width != args.width, "partial RoPE");
    BT_REFUSE(args.interleaved, "interleaved RoPE");
    BT_REFUSE(args.magnitude != 1, "RoPE's attention factor");
    return nullptr;
}

} // namespace bt

#endif
