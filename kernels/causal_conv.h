/* Gated DeltaNet's short convolution: depthwise and causal along the sequence, then SiLU. */
#ifndef BT_KERNELS_CAUSAL_CONV_H
#define BT_KERNELS_CAUSAL_CONV_H

#include "kernels/recurrent_state.h"

enum { BT_MAX_CONV_TAPS = 8 };

/* y[t, c] = silu(the sum over j of weight[c, j] * x[t - (taps - 1 - j), c]), where x is zero before
 * the token's document. */
typedef struct {
    bt_real type;
    int64_t batch, sequence, channels, taps;
    const int32_t *positions; /* NULL, or [batch, sequence]: each token's, within its document */
    const void *x;            /* [batch, sequence, channels] */
    const float *weight;      /* [channels, taps] */
    void *y;                  /* may not be x */
} bt_causal_conv_args;

typedef struct {
    bt_causal_conv_args forward; /* its `y` is unused */
    const void *dy;
    void *dx; /* may be neither x nor dy */
    float *d_weight;
    const float *d_weight_addend;
} bt_causal_conv_backward_args;

/* Decoding and prefill. The batch is 1, and `positions` is given. */
typedef struct {
    bt_causal_conv_args tokens;
    const int32_t *slots; /* [sequence]: see recurrent_state.h */
    void *states;         /* [slot, taps - 1, channels]: the last inputs, the latest first */
} bt_causal_conv_step_args;

BT_INLINE bt_fault bt_causal_conv_fault(const bt_causal_conv_args *args)
{
    return args->taps <= BT_MAX_CONV_TAPS ? NULL : "a causal convolution has at most 8 taps";
}

/* A task takes one channel over a segment of this many tokens of one sample. */
enum { BT_CONV_SEGMENT = 64 };

BT_INLINE int64_t bt_causal_conv_segments(const bt_causal_conv_args *args)
{
    return args->batch * bt_ceil_div(args->sequence, BT_CONV_SEGMENT);
}

/* Each segment's partial sums of d_weight. */
BT_INLINE size_t bt_causal_conv_backward_workspace(const bt_causal_conv_backward_args *args)
{
    const bt_causal_conv_args *forward = &args->forward;
    return (size_t)(bt_causal_conv_segments(forward) * forward->channels * forward->taps) *
           sizeof(float);
}

#endif
