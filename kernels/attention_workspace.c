#include "kernels/attention_workspace.h"

size_t bt_attention_workspace(const bt_attention_args *args, bt_target target)
{
    (void)args;
    (void)target;
    return 0;
}

/* Blocks take pairs of tiles in waves. A split must save more than its extra pass costs. */
int64_t bt_cuda_attention_splits(const bt_attention_args *args)
{
    enum { MULTIPROCESSORS = 132, PAIR_KEYS = 256 };
    const int64_t pairs = args->batch * args->heads * bt_ceil_div(args->key_sequence, PAIR_KEYS);
    int64_t best = 1;
    double least = (double)bt_ceil_div(pairs, MULTIPROCESSORS);
    for (int64_t splits = 2; args->type == BT_REAL_BF16 && splits <= args->group; splits++) {
        const double waves = (double)bt_ceil_div(pairs * splits, MULTIPROCESSORS) / (double)splits;
        if (args->group % splits == 0 && waves < 0.85 * least) {
            best = splits;
            least = waves;
        }
    }
    return best;
}

size_t bt_cuda_attention_stats_bytes(const bt_attention_backward_args *args)
{
    const bt_attention_args *forward = &args->forward;
    return forward->batch * forward->heads * forward->group *
           bt_ceil_div(forward->sequence, BT_CUDA_ATTENTION_QUERIES) *
           (bt_attention_backward_has_extras(args) ? BT_CUDA_ATTENTION_EXTRA_STATS_BYTES
                                                   : BT_CUDA_ATTENTION_STATS_BYTES);
}

size_t bt_attention_backward_workspace(const bt_attention_backward_args *args, bt_target target)
{
    bt_attention_backward_args resolved = *args;
    const bt_attention_args *forward = &resolved.forward;
    if (bt_attention_resolve(&resolved.forward))
        return 0;
    const int64_t heads = forward->batch * forward->heads;
    if (target == BT_TARGET_CUDA) {
        const int64_t splits = bt_cuda_attention_splits(forward);
        const int64_t partials = splits > 1 ? 2 * splits * heads * forward->key_sequence : 0;
        return bt_cuda_attention_stats_bytes(&resolved) +
               partials * forward->width * bt_real_bytes(forward->type);
    }
    const bt_cpu_attention_plan plan = bt_cpu_attention_plan_of(forward);
    return heads * plan.shares * 2 * plan.floats * sizeof(float);
}
