/* The kernels of decoding: skinny GEMMs, attention over the paged KV cache, and sampling. */
#ifndef BT_KERNELS_DECODING_H
#define BT_KERNELS_DECODING_H

#include "kernels/attention.h"
#include "kernels/gemm.h"
#include "kernels/mxfp4.h"

/* A layer's forward GEMM of few rows, whose weights `b` no kernel still queued writes: a GPU reads
 * them while earlier kernels run. Every array is dense and k-major, and has one type. */
typedef struct {
    bt_gemm_args matmul;
    /* NULL, or [n, k / 32]: then b.data holds MXFP4 codes, [n, k / 2], and 32 divides k. */
    const uint8_t *exponents;
} bt_skinny_gemm_args;

/* Whether MXFP4 weights are unpacked in registers. Otherwise they pass through the workspace. */
BT_INLINE bool bt_skinny_gemm_unpacks_in_registers(const bt_gemm_args *matmul, bt_target target)
{
    if (target == BT_TARGET_CPU)
        return matmul->m <= 4;
    return matmul->type == BT_REAL_BF16 && matmul->m <= 128 && matmul->k % 128 == 0 &&
           matmul->k <= 32768;
}

size_t bt_skinny_gemm_workspace(const bt_skinny_gemm_args *args, bt_target target);

enum { BT_PAGE_TOKENS = 16 };

/* PagedAttention. Appends each token's key and value to its sequence's pages of the KV cache, then
 * lets its queries see that sequence up to there. Several tokens may be of one sequence: they are
 * then neighbours and in order, a prefill chunk, and the rest of its last page is cleared. */
typedef struct {
    bt_real type;
    int64_t tokens, heads, group, width; /* KV heads; `width` is the head_dim of q and k */
    float scale;
    const int32_t *positions; /* [tokens] */
    /* [tokens]: where its sequence's pages begin in `pages`. Below 0, the token only pads the
     * batch: it stores nothing, and gets zeros. */
    const int32_t *starts;
    const int32_t *pages;
    bt_heads q, k, v;
    void *cache; /* [page, heads, BT_PAGE_TOKENS, width + value_width]: a key, then its value */
    void *out;   /* [tokens, heads, group, value_width] */

    /* As in bt_attention_args. */
    int64_t value_width, window;
    float soft_cap;
    const float *sinks;
} bt_paged_attention_args;

/* Fills in the size that 0 stands for, and checks the sizes. Back ends work on the result. */
BT_INLINE bt_fault bt_paged_attention_resolve(bt_paged_attention_args *args)
{
    args->value_width = args->value_width ? args->value_width : args->width;
    if (args->window < 0)
        return "a sliding window must be positive";
    args->window = args->window > INT32_MAX ? 0 : args->window;
    return bt_head_dims_fault(args->width, args->value_width);
}

/* The first position that a query sees, when its own is end - 1. */
BT_INLINE int32_t bt_window_start(int32_t window, int32_t end)
{
    return window > 0 && end > window ? end - window : 0;
}

/* Whether the token follows the one before it in the same sequence: they are of one prefill chunk.
 */
BT_INLINE bool bt_continues_chunk(const bt_paged_attention_args *args, int64_t token)
{
    return token > 0 && token < args->tokens && args->starts[token] >= 0 &&
           args->starts[token] == args->starts[token - 1] &&
           args->positions[token] == args->positions[token - 1] + 1;
}

/* How many entries after the token's are cleared. Prefill reads whole pages, and a weight of zero
 * would not hide a NaN that an earlier sequence left there. */
BT_INLINE int64_t bt_entries_to_clear(const bt_paged_attention_args *args, int64_t token)
{
    const bool ends_chunk = bt_continues_chunk(args, token) && !bt_continues_chunk(args, token + 1);
    return ends_chunk ? BT_PAGE_TOKENS - 1 - args->positions[token] % BT_PAGE_TOKENS : 0;
}

/* The element of the cache at which the key of a position begins. */
BT_INLINE int64_t bt_paged_entry(const bt_paged_attention_args *args, const int32_t *pages,
                                 int64_t head, uint32_t position)
{
    const int64_t line = pages[position / BT_PAGE_TOKENS] * args->heads + head;
    return (line * BT_PAGE_TOKENS + position % BT_PAGE_TOKENS) * (args->width + args->value_width);
}

enum { BT_MAX_ALTERNATIVES = 20 };

/* How one token is sampled. top_k and then top_p narrow the field; tokens that tie with the last
 * one in stay in. */
typedef struct {
    uint64_t key;         /* of the random numbers */
    float temperature;    /* 0 takes the likeliest token, the first of equals */
    float top_p;          /* 1 for no limit */
    int32_t top_k;        /* 0 for no limit */
    int32_t given;        /* from 0 on, this token is taken */
    int32_t alternatives; /* how many of the likeliest tokens are listed */
    int32_t scored;       /* whether log-probabilities are wanted */
} bt_sample_options;

/* The log-probability is the model's own, before temperature and limits. */
typedef struct {
    int32_t token;
    float log_probability;
} bt_scored_token;

/* What the options do not ask for is left as it was. */
typedef struct {
    bt_scored_token chosen, alternatives[BT_MAX_ALTERNATIVES];
} bt_sample_result;

typedef struct {
    bt_real type;
    int64_t rows, count, stride; /* only the first `count` logits of a row take part */
    const void *logits;
    const bt_sample_options *options; /* [rows], with no more alternatives than `count` */
    bt_sample_result *choices;        /* [rows] */
} bt_sample_args;

/* Sampling is an exponential race (the Gumbel-max trick): the token with the least -ln(1 - u) / p
 * wins. This gives a token's u, which is finest near 0, where the winners are. */
BT_INLINE float bt_race_uniform(uint64_t key, int64_t token)
{
    const float u =
        ((float)(uint32_t)(bt_random_key(key, (uint64_t)token) >> 32) + 0.5f) * 0x1p-32f;
    return u < 1 ? u : 1 - 0x1p-24f;
}

#endif
