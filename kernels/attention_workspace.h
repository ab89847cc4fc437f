/* How attention's backward pass lays out its workspace on each back end. */
#ifndef BT_KERNELS_ATTENTION_WORKSPACE_H
#define BT_KERNELS_ATTENTION_WORKSPACE_H

#include "kernels/attention.h"

/* On a GPU, the first kernel leaves the others each query's logsumexp and delta, in blocks of 64
 * queries. Outside the plain case a block also has its queries' masks and dropout keys. */
enum {
    BT_CUDA_ATTENTION_QUERIES = 64,
    BT_CUDA_ATTENTION_STATS_BYTES = 528,
    BT_CUDA_ATTENTION_EXTRA_STATS_BYTES = 1552,
    BT_CUDA_ATTENTION_TILE_BYTES = 8192, /* of dS: 64 x 64 in bf16 */
};

/* Whether the mask is more than causal or full, or the softmax more than plain. Hopper has faster
 * kernels for when it is not. Here and below, the arguments are resolved ones. */
BT_INLINE bool bt_attention_has_extras(const bt_attention_args *args)
{
    return args->positions || args->dropout.rate > 0 || args->window || args->soft_cap > 0 ||
           args->sinks || args->query_offset || args->key_sequence != args->sequence;
}

BT_INLINE bool bt_attention_backward_has_extras(const bt_attention_backward_args *args)
{
    return bt_attention_has_extras(&args->forward) || args->d_logsumexp;
}

/* With few KV heads there are too few tiles of keys to fill a GPU, so each GQA group is split among
 * this many blocks, whose partial dk and dv follow the statistics. It depends on the sizes
 * alone. */
int64_t bt_cuda_attention_splits(const bt_attention_args *args);
size_t bt_cuda_attention_stats_bytes(const bt_attention_backward_args *args);

/* Hopper's backward pass may store dS, the gradient of the scores, and so compute the scores only
 * once. It keeps the tiles of the causal triangle, or of a sliding window's band: for each block of
 * queries, from the diagonal backwards. Memory is bounded by taking the heads in waves. */
typedef struct {
    int32_t wave_heads; /* KV heads, counted over the batch; 0 if dS is not stored */
    int32_t diagonal;   /* the last block of keys that the first block of queries sees */
    int32_t band;       /* the most tiles that a block of queries has */
    int32_t tiles;      /* of a query head */
} bt_stored_ds;

bt_stored_ds bt_cuda_attention_stored_ds(const bt_attention_args *args);
size_t bt_cuda_attention_stored_ds_offset(const bt_attention_backward_args *args);

/* Among a query head's tiles, the first of a block of queries. */
BT_INLINE int64_t bt_stored_ds_row(const bt_stored_ds *ds, int64_t block)
{
    const int64_t most = ds->band > ds->diagonal ? ds->band - ds->diagonal - 1 : 0;
    const int64_t growing = block < most ? block : most;
    return growing * (2 * ds->diagonal + growing + 1) / 2 + (block - growing) * ds->band;
}

/* Both are whole numbers of register tiles in every instruction set. */
enum { BT_CPU_ATTENTION_QUERIES = 32, BT_CPU_ATTENTION_KEYS = 48 };

/* Each KV head's queries are split among `shares` tasks, so that few heads still fill many
 * threads. A task has `floats` for dk and as many for dv, in rows `stride` apart. */
typedef struct {
    int64_t shares, stride, floats;
} bt_cpu_attention_plan;

static inline bt_cpu_attention_plan bt_cpu_attention_plan_of(const bt_attention_args *args)
{
    enum { WANTED_TASKS = 32, SPARE_ROWS = 8, ROW_UNIT = 32 };
    const int64_t blocks = args->group * bt_ceil_div(args->sequence, BT_CPU_ATTENTION_QUERIES);
    const int64_t wanted = bt_ceil_div(WANTED_TASKS, args->batch * args->heads);
    const int64_t stride = bt_round_up(args->width, ROW_UNIT);
    const bt_cpu_attention_plan plan = {wanted < blocks ? wanted : blocks, stride,
                                        (args->key_sequence + SPARE_ROWS) * stride};
    return plan;
}

#endif
