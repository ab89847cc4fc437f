/* Scaled dot-product attention with grouped queries, never storing the scores. */
#ifndef BT_KERNELS_ATTENTION_H
#define BT_KERNELS_ATTENTION_H

#include "kernels/launch.h"
#include "kernels/random.h"

/* Element d of key/value head h at token t of sample b is at
 * (b * sequence + t) * token_stride + h * head_stride + d. That head's `group` query heads lie
 * `width` apart from there. So q, k and v can point into one [.., heads, group + 2, width] array.
 */
typedef struct {
    void *data;
    int64_t token_stride, head_stride;
} bt_heads;

typedef struct {
    bt_real type;
    bool tf32; /* fp32 operands may be rounded to tf32; otherwise they keep fp32's accuracy */
    int64_t batch, sequence, heads, group, width; /* key/value heads; width up to 256 */
    float scale;
    bool causal;
    /* NULL, or [batch, sequence] with `causal`: each token's position within its document.
     * The query at t then sees keys t - positions[t] to t. */
    const int32_t *positions;
    /* On the probabilities. The line is (h * group + member) << 32 | query; the element the key. */
    bt_dropout_mask dropout;
    bt_heads q, k, v;
    void *out;        /* [batch, sequence, heads, group, width] */
    float *logsumexp; /* [batch, heads, group, sequence]: ln of each row's sum of exp(score) */
} bt_attention_args;

typedef struct {
    bt_attention_args forward; /* its `out` and `logsumexp` are inputs here */
    const void *d_out;
    bt_heads dq, dk, dv; /* overwritten */
} bt_attention_backward_args;

size_t bt_attention_workspace(const bt_attention_args *args, bt_target target);
size_t bt_attention_backward_workspace(const bt_attention_backward_args *args, bt_target target);

#endif
