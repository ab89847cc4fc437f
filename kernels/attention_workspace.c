#include "kernels/attention_workspace.h"

#include "kernels/workspace.h"

enum { MULTIPROCESSORS = 132, PAIR_KEYS = 256 };

size_t bt_attention_workspace(const bt_attention_args *args, bt_target target)
{
    (void)args;
    (void)target;
    return 0;
}

/* Blocks take pairs of tiles in waves. A split must save more than its extra pass costs. */
int64_t bt_cuda_attention_splits(const bt_attention_args *args)
{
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
    const int64_t blocks = forward->batch * forward->heads * forward->group *
                           bt_ceil_div(forward->sequence, BT_CUDA_ATTENTION_QUERIES);
    return bt_round_up(blocks * (bt_attention_backward_has_extras(args)
                                     ? BT_CUDA_ATTENTION_EXTRA_STATS_BYTES
                                     : BT_CUDA_ATTENTION_STATS_BYTES),
                       256);
}

/* How often the multiprocessors each take a pair of key tiles, over all waves of heads. */
static int64_t rounds_with(const bt_attention_args *args, int64_t wave_heads)
{
    const int64_t heads = args->batch * args->heads;
    const int64_t pairs =
        bt_cuda_attention_splits(args) * bt_ceil_div(args->key_sequence, PAIR_KEYS);
    return heads / wave_heads * bt_ceil_div(wave_heads * pairs, MULTIPROCESSORS) +
           bt_ceil_div(heads % wave_heads * pairs, MULTIPROCESSORS);
}

/* A tile's trip through memory takes as long as the two matmuls that it saves at 96 columns. Heads
 * that are wide, or capped, save three. Those of 128 gain only where rows of scores are long enough
 * to pay for the kernel that finds the deltas. */
static bool storing_ds_pays(const bt_attention_args *args)
{
    if (args->type != BT_REAL_BF16 || !args->causal || args->dropout.rate > 0 || args->width <= 96)
        return false;
    return args->width > 128 || args->soft_cap > 0 ||
           (!bt_attention_has_extras(args) && args->sequence >= 2048);
}

bt_stored_ds bt_cuda_attention_stored_ds(const bt_attention_args *args)
{
    enum {
        BLOCK = BT_CUDA_ATTENTION_QUERIES,
        MOST_TILES = (5 << 28) / BT_CUDA_ATTENTION_TILE_BYTES
    };
    const int64_t blocks = bt_ceil_div(args->sequence, BLOCK), heads = args->batch * args->heads;
    bt_stored_ds ds = {.diagonal = (int32_t)bt_ceil_div(args->query_offset, BLOCK)};
    ds.band = (int32_t)(args->window ? bt_ceil_div(args->window - 1, BLOCK) + 1 +
                                           (args->query_offset % BLOCK > 0)
                                     : ds.diagonal + blocks);
    const int64_t tiles = bt_stored_ds_row(&ds, blocks);
    const int64_t fitting = bt_least(heads, MOST_TILES / (tiles * args->group));
    if (fitting == 0 || !storing_ds_pays(args))
        return ds;
    int64_t best = fitting;
    for (int64_t waves = bt_ceil_div(heads, fitting), last = waves + 2; waves <= last; waves++)
        if (rounds_with(args, bt_ceil_div(heads, waves)) < rounds_with(args, best))
            best = bt_ceil_div(heads, waves);
    /* Small waves leave multiprocessors idle. Wide heads gain more, and so can bear more of that.
     */
    const double bearable = args->width > 128 ? 1.4 : 1.1;
    if ((double)rounds_with(args, best) <= bearable * (double)rounds_with(args, heads)) {
        ds.wave_heads = (int32_t)best;
        ds.tiles = (int32_t)tiles;
    }
    return ds;
}

/* It follows the statistics and the partial dk and dv. */
size_t bt_cuda_attention_stored_ds_offset(const bt_attention_backward_args *args)
{
    const bt_attention_args *forward = &args->forward;
    const int64_t splits = bt_cuda_attention_splits(forward);
    const int64_t rows = forward->batch * forward->heads * forward->key_sequence;
    const int64_t partials = splits > 1 ? 2 * splits * rows * forward->width : 0;
    return bt_cuda_attention_stats_bytes(args) +
           bt_round_up(partials * (int64_t)bt_real_bytes(forward->type), 256);
}

size_t bt_attention_backward_workspace(const bt_attention_backward_args *args, bt_target target)
{
    bt_attention_backward_args resolved = *args;
    const bt_attention_args *forward = &resolved.forward;
    if (bt_attention_resolve(&resolved.forward))
        return 0;
    const int64_t heads = forward->batch * forward->heads;
    if (target == BT_TARGET_CUDA) {
        const bt_stored_ds ds = bt_cuda_attention_stored_ds(forward);
        return bt_cuda_attention_stored_ds_offset(&resolved) +
               ds.wave_heads * forward->group * ds.tiles * BT_CUDA_ATTENTION_TILE_BYTES;
    }
    const bt_cpu_attention_plan plan = bt_cpu_attention_plan_of(forward);
    return heads * plan.shares * 2 * plan.floats * sizeof(float);
}
