#include "kernels/attention.h"

size_t bt_attention_workspace(const bt_attention_args *args, bt_target target)
{
    (void)args;
    (void)target;
    return 0;
}

size_t bt_attention_backward_workspace(const bt_attention_backward_args *args, bt_target target)
{
    const bt_attention_args *forward = &args->forward;
    const int64_t queries = forward->batch * forward->heads * forward->group * forward->sequence;
    return target == BT_TARGET_CUDA ? queries * sizeof(float) : 0;
}
