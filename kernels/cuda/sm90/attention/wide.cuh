/* The entry points of the kernels for bf16 heads wider than 128, or with a soft cap. */
#ifndef BT_KERNELS_CUDA_SM90_ATTENTION_WIDE_CUH
#define BT_KERNELS_CUDA_SM90_ATTENTION_WIDE_CUH

#include "kernels/cuda/sm90/attention/backward.cuh"

namespace bt::sm90::attention
{

bt_fault wide_forward(const bt_attention_args &args, const bt_launch *launch);
bt_fault wide_backward(const BackwardParameters &parameters, const bt_launch *launch);

} // namespace bt::sm90::attention

#endif
