/* Weight updates. What changes from step to step is read from device memory. */
#ifndef BT_KERNELS_OPTIM_H
#define BT_KERNELS_OPTIM_H

#include "kernels/launch.h"

/* *norm = sqrt(*sum_of_squares); *factor = min(1, limit / (*norm + 1e-6)), or 1 with no limit. */
typedef struct {
    float limit; /* 0 for none */
    const float *sum_of_squares;
    float *norm, *factor;
} bt_clip_args;

/* One pass that scales the gradient, updates, casts, and clears the gradient for the next step:
 *     g = gradient * *gradient_scale
 *     mean += (1 - beta1) * (g - mean);  square += (1 - beta2) * (g * g - square)
 *     master = master * (1 - lr * decay) - lr * (mean / c1) / (sqrt(square / c2) + epsilon) */
typedef struct {
    int64_t count;
    double beta1, beta2; /* 1 - beta would lose digits in fp32 */
    float epsilon, decay;
    const float *rates; /* lr, c1 = 1 - beta1^step, c2 = 1 - beta2^step */
    const float *gradient_scale;
    float *master, *gradient, *mean, *square;
    void *working; /* the master in bf16, or NULL */
} bt_adamw_args;

#endif
