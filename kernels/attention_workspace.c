#include "kernels/attention_workspace.h"

size_t bt_attention_workspace(const bt_attention_args *args, bt_target target)
{
    (void)args;
    (void)target;
    return 0;
}

size_t bt_attention_backward_workspace(const bt_attention_backward_args *args, bt_target target)
{
    const bt_attention_args *forward = &args->forward;
    const int64_t heads = forward->batch * forward->heads;
    if (target == BT_TARGET_CUDA) {
        const bool extras = forward->positions || forward->dropout.rate > 0;
        return heads * forward->group * bt_ceil_div(forward->sequence, BT_CUDA_ATTENTION_QUERIES) *
               (extras ? BT_CUDA_ATTENTION_EXTRA_NOTE_BYTES : BT_CUDA_ATTENTION_NOTE_BYTES);
    }
    const bt_cpu_attention_plan plan = bt_cpu_attention_plan_of(forward);
    return heads * plan.shares * 2 * plan.floats * sizeof(float);
}
