/* Sums, in an order fixed by the sizes. */
#ifndef BT_KERNELS_REDUCE_H
#define BT_KERNELS_REDUCE_H

#include "kernels/launch.h"

/* *total = *scale * (the sum of x, or of its squares) + *addend. */
typedef struct {
    int64_t count;
    bool squares;
    const float *x;
    const float *scale; /* one number on the device, or NULL for 1 */
    const float *addend;
    float *total;
} bt_sum_args;

/* sums[j] = sum over i of x[i * stride + j], + addend[j]. */
typedef struct {
    bt_real type;
    int64_t rows, width, stride;
    const void *x;
    const float *addend;
    float *sums;
} bt_column_sum_args;

size_t bt_sum_workspace(const bt_sum_args *args, bt_target target);
size_t bt_column_sum_workspace(const bt_column_sum_args *args, bt_target target);

#endif
