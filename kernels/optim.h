/* Gradient clipping and fused AdamW. What changes from step to step is read from device memory. */
#ifndef BT_KERNELS_OPTIM_H
#define BT_KERNELS_OPTIM_H

#include "kernels/random.h"
#include "kernels/split_master.h"

/* *norm = sqrt(*sum_of_squares); *factor = min(1, limit / (*norm + 1e-6)), or 1 with no limit. */
typedef struct {
    float limit; /* 0 for none */
    const float *sum_of_squares;
    float *norm, *factor;
} bt_clip_args;

/* One pass that scales the gradient, updates, casts, and clears the gradient for the next step:
 *     g = gradient * *gradient_scale
 *     exp_avg += (1 - beta1) * (g - exp_avg);  exp_avg_sq += (1 - beta2) * (g * g - exp_avg_sq)
 *     master = master * (1 - lr * decay) - lr * (exp_avg / c1) / (sqrt(exp_avg_sq / c2) + epsilon)
 *
 * A bf16 exp_avg and exp_avg_sq are stored with stochastic rounding, since most updates are below
 * their last place. Element i draws r = bt_random_bits(bt_random_key(key, *step), first + i): its
 * low half is added to exp_avg's fp32 bits before they are cut, and its high half to
 * exp_avg_sq's. */
typedef struct {
    int64_t count;
    double beta1, beta2; /* 1 - beta would lose digits in fp32 */
    float epsilon, decay;
    const float *rates; /* lr, c1 = 1 - beta1^step, c2 = 1 - beta2^step */
    const float *gradient_scale;
    float *master, *gradient;
    void *exp_avg, *exp_avg_sq;
    void *compute_copy;      /* the master in bf16, or NULL */
    bt_remainder *remainder; /* or NULL; with the compute copy, it stands in for `master` */

    bt_real state_type;   /* of exp_avg and exp_avg_sq; the rest serves only bf16 */
    uint64_t key;         /* tells this array from the others */
    int64_t first;        /* where this rank's part starts in the array */
    const uint64_t *step; /* any number that differs from step to step */

    bool keeps_gradient; /* does not clear it */
} bt_adamw_args;

#endif
