/* LayerNorm (`centred`) and RMSNorm over the rows of [rows, width]. */
#ifndef BT_KERNELS_NORM_H
#define BT_KERNELS_NORM_H

#include "kernels/launch.h"

/* y = (x - mean) * scale * (weight + weight_offset) + bias, where scale = 1 / sqrt(mean((x -
 * mean)^2) + epsilon). An addend is added once that has been rounded. */
typedef struct {
    bt_real type;
    bool centred; /* otherwise the mean is taken as 0 */
    int64_t rows, width;
    float epsilon;
    const void *x;
    const float *weight, *bias; /* [width]; the bias may be NULL */
    void *y;
    float *moments;      /* [rows, 2]: mean and scale */
    float weight_offset; /* 1 for Gemma's 1 + w */
    const void *addend;  /* NULL, or a post-norm's residual; not with quantisation */
} bt_norm_args;

typedef struct {
    bt_real type;
    bool centred;
    int64_t rows, width;
    const void *dy, *x;
    const float *weight, *moments;
    void *dx;                 /* may be dy */
    float *d_weight, *d_bias; /* [width]; d_bias may be NULL */
    const void *dx_addend;
    const float *d_weight_addend, *d_bias_addend;
    float weight_offset;
    float *maximum; /* NULL, or receives the amax of dx */
} bt_norm_backward_args;

size_t bt_norm_backward_workspace(const bt_norm_backward_args *args, bt_target target);

#endif
