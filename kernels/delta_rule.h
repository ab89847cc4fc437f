/* The gated delta rule: the linear attention of Gated DeltaNet, as Qwen3-Next has it.
 *
 * Each value head has a recurrent state S, [width, value_width], which is zero where a document
 * begins. With q and k over their L2 norms, sqrt(sum of squares + 1e-6), a token does
 *     S *= exp(log_decay);  S += k (beta (v - k^T S))^T;  out = q^T S / sqrt(width). */
#ifndef BT_KERNELS_DELTA_RULE_H
#define BT_KERNELS_DELTA_RULE_H

#include "kernels/attention.h"
#include "kernels/recurrent_state.h"

#define BT_DELTA_RULE_EPSILON 1e-6f

typedef struct {
    bt_real type;
    bool tf32; /* fp32 operands may be rounded to tf32 */
    /* `heads` of q and k, each serving `group` value heads. Both widths are at most 256. */
    int64_t batch, sequence, heads, group, width, value_width;
    const int32_t *positions;      /* NULL, or [batch, sequence]: a document begins where it is 0 */
    bt_heads q, k, v;              /* a head's `group` value heads lie `value_width` apart in v */
    const float *log_decay, *beta; /* [batch, sequence, heads, group]; log_decay is at most 0 */
    void *out;                     /* [batch, sequence, heads, group, value_width] */
} bt_delta_rule_args;

typedef struct {
    bt_delta_rule_args forward; /* the states are recomputed; `out` is unused */
    const void *d_out;
    bt_heads dq, dk, dv; /* overwritten; they may not be q, k and v */
    float *d_log_decay, *d_beta;
} bt_delta_rule_backward_args;

/* Decoding and prefill, token by token. The batch is 1, and `positions` is given. */
typedef struct {
    bt_delta_rule_args tokens;
    const int32_t *slots; /* [sequence]: see recurrent_state.h */
    float *states;        /* [slot, heads, group, value_width, width] */
} bt_delta_rule_step_args;

BT_INLINE bt_fault bt_delta_rule_fault(const bt_delta_rule_args *args)
{
    const bool fits = args->width <= BT_MAX_HEAD_DIM && args->value_width <= BT_MAX_HEAD_DIM;
    return fits ? NULL : "Gated DeltaNet's heads are at most 256 wide";
}

size_t bt_delta_rule_workspace(const bt_delta_rule_args *args, bt_target target);
size_t bt_delta_rule_backward_workspace(const bt_delta_rule_backward_args *args, bt_target target);

#endif
