/* The gradient of attention sinks, from the deltas that the backward pass left in the workspace. */
#ifndef BT_KERNELS_CUDA_ATTENTION_SINKS_CUH
#define BT_KERNELS_CUDA_ATTENTION_SINKS_CUH

#include "kernels/cuda/reduce.cuh"

namespace bt::attention
{

/* A sink's value is zero, so its gradient is -delta times its probability, over all queries. A
 * block has one query head. deltas(index, query) takes an index in [batch, heads, group]. */
template <typename Deltas>
__global__ void sink_gradient_kernel(const __grid_constant__ bt_attention_backward_args backward,
                                     Deltas deltas)
{
    __shared__ TeamSlots<1> slots;
    const bt_attention_args &args = backward.forward;
    const float sink = args.sinks[blockIdx.x];
    float sum = 0;
    for (int index = blockIdx.x; index < args.batch * gridDim.x; index += gridDim.x)
        for (int query = threadIdx.x; query < args.sequence; query += blockDim.x)
            sum -=
                expf(sink - args.logsumexp[index * args.sequence + query]) * deltas(index, query);
    sum = team_sum(sum, slots);
    if (threadIdx.x == 0)
        backward.d_sinks[blockIdx.x] =
            sum + load_addend<float, 1>(backward.d_sinks_addend, blockIdx.x)[0];
}

template <typename Deltas>
bt_fault differentiate_sinks(const bt_attention_backward_args &args, Deltas deltas,
                             const bt_launch *launch)
{
    if (!args.d_sinks)
        return nullptr;
    sink_gradient_kernel<<<args.forward.heads * args.forward.group, 512, 0, stream_of(launch)>>>(
        args, deltas);
    return launch_fault();
}

} // namespace bt::attention

#endif
