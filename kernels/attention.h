/* FlashAttention: scaled dot-product attention with grouped-query heads (GQA). An online softmax
 * takes the keys a tile at a time, so the score matrix is never stored. */
#ifndef BT_KERNELS_ATTENTION_H
#define BT_KERNELS_ATTENTION_H

#include "kernels/pointwise.h"
#include "kernels/random.h"

/* Element d of KV head h at token t of sample b is at
 * (b * tokens + t) * token_stride + h * head_stride + d, where a sample has `sequence` tokens of q
 * and `key_sequence` of k and v. That head's `group` query heads lie `width` apart from there. So
 * q, k and v may be three arrays, or point into one packed [.., heads, group + 2, width] array. */
typedef struct {
    void *data;
    int64_t token_stride, head_stride;
} bt_heads;

typedef struct {
    bt_real type;
    bool tf32; /* fp32 operands may be rounded to tf32; otherwise they keep fp32's accuracy */
    int64_t batch, sequence, heads, group, width; /* KV heads; `width` is the head_dim of q and k */
    float scale;
    bool causal;
    /* NULL, or [batch, sequence] with `causal`: each query's position within its packed document.
     * The query then sees its own key and the `position` keys before that. */
    const int32_t *positions;
    /* On the probabilities. The line is (h * group + member) << 32 | the query's own key; the
     * element is the key. */
    bt_dropout_mask dropout;
    bt_heads q, k, v;
    void *out;        /* [batch, sequence, heads, group, value_width] */
    float *logsumexp; /* [batch, heads, group, sequence]: of each query's scores and its sink */

    int64_t value_width; /* the head_dim of v and out, at most `width`, as in MLA; 0 for `width` */
    int64_t
        window; /* sliding window: a causal query sees this many keys, with its own; 0 for all */
    float soft_cap; /* score = soft_cap * tanh(scale * q.k / soft_cap); 0 for none */
    /* NULL, or attention sinks, [heads, group]: one more logit in each softmax, with no value. */
    const float *sinks;
    /* For context parallelism: a sample has `key_sequence` keys (0 for `sequence`), and query t's
     * own key is t + query_offset. */
    int64_t key_sequence, query_offset;
} bt_attention_args;

typedef struct {
    bt_attention_args forward; /* its `out` and `logsumexp` are inputs here */
    const void *d_out;
    bt_heads dq, dk, dv;      /* overwritten; a key that no query sees gets zeros */
    const float *d_logsumexp; /* or NULL for zeros */
    float *d_sinks;           /* NULL, or [heads, group] with sinks */
    const float *d_sinks_addend;
} bt_attention_backward_args;

/* The backward pass of packed heads, and then RoPE's: `rope` is the inverse rotation of dq and dk,
 * in place. */
typedef struct {
    bt_attention_backward_args attention;
    bt_rope_args rope;
} bt_attention_rope_backward_args;

BT_INLINE bt_fault bt_head_dims_fault(int64_t width, int64_t value_width)
{
    if (width > BT_MAX_HEAD_DIM)
        return "attention heads are at most 256 wide";
    return value_width > width ? "attention's value heads may not be wider than its key heads"
                               : NULL;
}

/* Fills in the sizes that 0 stands for, and checks them. Back ends work on the result. */
BT_INLINE bt_fault bt_attention_resolve(bt_attention_args *args)
{
    args->value_width = args->value_width ? args->value_width : args->width;
    args->key_sequence = args->key_sequence ? args->key_sequence : args->sequence;
    if (args->window >= args->key_sequence)
        args->window = 0;
    if (args->window < 0 || (args->window > 0 && !args->causal))
        return "a sliding window must be positive, and its attention causal";
    if (args->query_offset < 0 ||
        (args->causal && args->query_offset + args->sequence > args->key_sequence))
        return "causal attention's queries must lie among its keys";
    return bt_head_dims_fault(args->width, args->value_width);
}

/* The first key that a query of the sample sees. */
BT_INLINE int32_t bt_attention_first_key(const bt_attention_args *args, int64_t sample,
                                         int32_t query)
{
    const int32_t own = query + (int32_t)args->query_offset, window = (int32_t)args->window;
    int32_t before = args->positions ? args->positions[sample * args->sequence + query] : own;
    before = window > 0 && before >= window ? window - 1 : before;
    return before < own ? own - before : 0;
}

size_t bt_attention_workspace(const bt_attention_args *args, bt_target target);
size_t bt_attention_backward_workspace(const bt_attention_backward_args *args, bt_target target);

#endif
