/* The causal convolution. A thread has one task, and neighbours have neighbouring channels. */
#include "kernels/causal_conv_tasks.h"
#include "kernels/cuda/reduce.cuh"

namespace bt
{
namespace
{

constexpr int USUAL_TAPS = 4;

/* With the type a constant, a task's loads and stores have no branches. TAPS is 0 for any number.
 */
template <bt_real TYPE, int TAPS>
__global__ void forward_kernel(bt_causal_conv_args args)
{
    args.type = TYPE;
    args.taps = TAPS ? TAPS : args.taps;
    if (flat_index() < bt_causal_conv_segments(&args) * args.channels)
        bt_conv_forward_task(&args, flat_index() / args.channels, flat_index() % args.channels);
}

struct Backward : bt_causal_conv_backward_args {
    float *partials;
};

template <bt_real TYPE, int TAPS>
__global__ void backward_kernel(Backward args)
{
    args.forward.type = TYPE;
    args.forward.taps = TAPS ? TAPS : args.forward.taps;
    const int64_t channels = args.forward.channels;
    if (flat_index() < bt_causal_conv_segments(&args.forward) * channels)
        bt_conv_backward_task(&args, flat_index() / channels, flat_index() % channels,
                              args.partials);
}

template <bool SAVES>
__global__ void step_kernel(bt_causal_conv_step_args args)
{
    const int64_t token = flat_index() / args.tokens.channels;
    if (token < args.tokens.sequence)
        (SAVES ? bt_conv_save_task : bt_conv_step_task)(&args, token,
                                                        flat_index() % args.tokens.channels);
}

} // namespace
} // namespace bt

using namespace bt;

bt_fault bt_cuda_causal_conv(const bt_causal_conv_args *args, const bt_launch *launch)
{
    BT_PASS_FAULT(bt_causal_conv_fault(args));
    launch_flat(args->type == BT_REAL_F32  ? forward_kernel<BT_REAL_F32, 0>
                : args->taps == USUAL_TAPS ? forward_kernel<BT_REAL_BF16, USUAL_TAPS>
                                           : forward_kernel<BT_REAL_BF16, 0>,
                bt_causal_conv_segments(args) * args->channels, args, launch);
    return launch_fault();
}

bt_fault bt_cuda_causal_conv_backward(const bt_causal_conv_backward_args *args,
                                      const bt_launch *launch)
{
    const bt_causal_conv_args &forward = args->forward;
    BT_PASS_FAULT(bt_causal_conv_fault(&forward));
    const int64_t segments = bt_causal_conv_segments(&forward);
    const Backward backward = {*args, static_cast<float *>(launch->workspace)};
    launch_flat(forward.type == BT_REAL_F32  ? backward_kernel<BT_REAL_F32, 0>
                : forward.taps == USUAL_TAPS ? backward_kernel<BT_REAL_BF16, USUAL_TAPS>
                                             : backward_kernel<BT_REAL_BF16, 0>,
                segments * forward.channels, &backward, launch);
    BT_PASS_FAULT(launch_fault());
    return finish_sums(segments, forward.channels * forward.taps,
                       {backward.partials, args->d_weight_addend, args->d_weight}, {}, launch);
}

bt_fault bt_cuda_causal_conv_step(const bt_causal_conv_step_args *args, const bt_launch *launch)
{
    const int64_t tasks = args->tokens.sequence * args->tokens.channels;
    launch_flat(step_kernel<false>, tasks, args, launch);
    launch_flat(step_kernel<true>, tasks, args, launch);
    return launch_fault();
}
