/* Softmax cross-entropy over rows of logits. */
#ifndef BT_KERNELS_LOSS_H
#define BT_KERNELS_LOSS_H

#include "kernels/launch.h"

/* losses[i] = -ln softmax(logits[i])[targets[i]]. With `gradient`, the row is then overwritten
 * by *scale * (softmax - one-hot). A negative target gives no loss and a row of zeros.
 * The elements between `classes` and `stride` hold anything, and may be overwritten. */
typedef struct {
    bt_real type;
    int64_t rows, classes, stride;
    bool gradient;
    const int32_t *targets;
    const float *scale; /* one number on the device */
    void *logits;
    float *losses;
} bt_cross_entropy_args;

#endif
