/* Batch norm over the rows of x [rows, channels]. Both passes first sum slices of the rows, and
 * the backward one finds the moments again, so that nothing is kept between them. */
#ifndef BT_KERNELS_BATCH_NORM_H
#define BT_KERNELS_BATCH_NORM_H

#include "kernels/launch.h"

typedef struct {
    bt_real type;
    int64_t rows, channels;
    float epsilon;
    const void *x;
    const float *weight, *bias;
    void *y;
} bt_batch_norm_args;

typedef struct {
    bt_batch_norm_args forward; /* with no bias and no y */
    const void *dy;
    void *dx;
    float *d_weight, *d_bias;
    float *mean, *variance; /* each may be NULL; the variance is the unbiased one */
} bt_batch_norm_backward_args;

/* The workspace is [slices, sums, channels]. In the sums, x counts from its first row, which keeps
 * the variance from cancelling. */
enum { BT_BATCH_X, BT_BATCH_X_X, BT_BATCH_DY, BT_BATCH_DY_X, BT_BATCH_SUMS };

BT_INLINE int64_t bt_batch_norm_slice_rows(const bt_batch_norm_args *args)
{
    int64_t rows = bt_ceil_div(args->rows, 128);
    return rows < 64 ? 64 : rows;
}

BT_INLINE int64_t bt_batch_norm_slices(const bt_batch_norm_args *args)
{
    return bt_ceil_div(args->rows, bt_batch_norm_slice_rows(args));
}

BT_INLINE size_t bt_batch_norm_workspace(const bt_batch_norm_args *args)
{
    return (size_t)(bt_batch_norm_slices(args) * BT_BATCH_SUMS * args->channels) * sizeof(float);
}

#endif
