#include "kernels/causal_conv_tasks.h"
#include "kernels/cpu/isa.h"

static int threads_of(const bt_causal_conv_args *args, const bt_launch *launch)
{
    return threads_for(launch, args->batch * args->sequence * args->channels);
}

bt_fault ISA(causal_conv)(const bt_causal_conv_args *args, const bt_launch *launch)
{
    const bt_fault fault = bt_causal_conv_fault(args);
    if (fault)
        return fault;
    const int64_t tasks = bt_causal_conv_segments(args) * args->channels;
#pragma omp parallel for num_threads(threads_of(args, launch))
    for (int64_t task = 0; task < tasks; task++)
        bt_conv_forward_task(args, task / args->channels, task % args->channels);
    return NULL;
}

bt_fault ISA(causal_conv_backward)(const bt_causal_conv_backward_args *args,
                                   const bt_launch *launch)
{
    const bt_causal_conv_args *forward = &args->forward;
    const bt_fault fault = bt_causal_conv_fault(forward);
    if (fault)
        return fault;
    const int64_t segments = bt_causal_conv_segments(forward), channels = forward->channels;
#pragma omp parallel for num_threads(threads_of(forward, launch))
    for (int64_t task = 0; task < segments * channels; task++)
        bt_conv_backward_task(args, task / channels, task % channels, launch->workspace);
    const int64_t weights = channels * forward->taps;
    const bt_column_sum_args total = {BT_REAL_F32,   segments,          weights,
                                      weights,       launch->workspace, args->d_weight_addend,
                                      args->d_weight};
    return ISA(column_sum)(&total, launch);
}

bt_fault ISA(causal_conv_step)(const bt_causal_conv_step_args *args, const bt_launch *launch)
{
    const int64_t channels = args->tokens.channels, tasks = args->tokens.sequence * channels;
#pragma omp parallel num_threads(threads_of(&args->tokens, launch))
    {
#pragma omp for
        for (int64_t task = 0; task < tasks; task++)
            bt_conv_step_task(args, task / channels, task % channels);
#pragma omp for nowait
        for (int64_t task = 0; task < tasks; task++)
            bt_conv_save_task(args, task / channels, task % channels);
    }
    return NULL;
}
