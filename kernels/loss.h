/* Softmax cross-entropy over rows of logits. */
#ifndef BT_KERNELS_LOSS_H
#define BT_KERNELS_LOSS_H

#include <math.h>

#include "kernels/launch.h"

/* The target, or -1 if it is no class. */
BT_INLINE int32_t bt_class_or_none(int32_t target, int64_t classes)
{
    return target < classes ? target : -1;
}

/* losses[i] = -ln softmax(logits[i])[targets[i]]. With `gradient`, the row is then overwritten
 * by *scale * (softmax - one-hot). A target that is no class gives no loss and zeros.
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

/* The same in two steps, where each of `parts` ranks holds the `classes` from its own `first`. */

/* logsumexp[i] = ln of the sum of exp(logits[i]). */
typedef struct {
    bt_real type;
    int64_t rows, classes, stride;
    const void *logits;
    float *logsumexp;
} bt_log_sum_args;

/* A row's loss goes to the part that holds its target, and is 0 on the others. */
typedef struct {
    bt_cross_entropy_args part;
    int64_t first, parts;
    const float *logsumexp; /* [parts, rows] */
} bt_split_cross_entropy_args;

BT_INLINE float bt_joint_log_sum(const bt_split_cross_entropy_args *args, int64_t row)
{
    const float *logsumexp = args->logsumexp + row;
    float largest = logsumexp[0], sum = 0;
    for (int64_t part = 1; part < args->parts; part++)
        largest = fmaxf(largest, logsumexp[part * args->part.rows]);
    for (int64_t part = 0; part < args->parts; part++)
        sum += expf(logsumexp[part * args->part.rows] - largest);
    return largest + logf(sum);
}

#endif
