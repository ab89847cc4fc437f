/* Weight updates. They are graph code too, over flat fp32 vectors. */
#ifndef BLUTRAIN_OPTIM_H
#define BLUTRAIN_OPTIM_H

#include <stddef.h>

#include "blutrain/graph.h"

bt_value bt_sum_of_squares(bt_graph *g, bt_value x);

/* Over several vectors as one. BT_NONE among them is passed over. */
bt_value bt_total_of_squares(bt_graph *g, const bt_value *vectors, size_t count);

typedef struct {
    bt_value norm;   /* before clipping */
    bt_value factor; /* what brings the norm down to the limit */
} bt_clipping;

/* A limit of 0 only measures. */
bt_clipping bt_clip_factor(bt_graph *g, bt_value sum_of_squares, double limit);

typedef struct {
    bt_value master, gradient, mean, square;
    bt_value working; /* the master in bf16, or BT_NONE */
    bt_value step;    /* a BT_I64 scalar, which with the key seeds the rounding of bf16 moments */
} bt_adamw_state;

typedef struct {
    double beta1, beta2, epsilon, decay;
    int64_t key;
} bt_adamw_settings;

enum { BT_ADAMW_RATES = 3 };

/* The numbers that change from step to step, for the input `rates`. Steps count from 1. */
void bt_adamw_rates(bt_adamw_settings settings, double lr, int64_t step,
                    float rates[BT_ADAMW_RATES]);

/* The state after a step on gradient * gradient_scale. The new gradient is zero. */
bt_adamw_state bt_adamw(bt_graph *g, bt_adamw_state state, bt_value rates, bt_value gradient_scale,
                        bt_adamw_settings settings);

/* weights * (1 - lr * decay) - lr * direction. */
bt_value bt_step_along(bt_graph *g, bt_value weights, bt_value direction, bt_value lr,
                       double decay);

/* Muon's direction: a matrix whose last `contracted` dims count inputs, with its singular values
 * brought near to one, and then scaled to the size of AdamW's steps. Each expert is a matrix. */
bt_value bt_orthogonalise(bt_graph *g, bt_value matrix, int contracted);

#endif
