/* Sums, in an order fixed by the sizes. */
#ifndef BT_KERNELS_REDUCE_H
#define BT_KERNELS_REDUCE_H

#include "kernels/random.h"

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

/* *sum += the wrapping sum over i of bt_checksum_term(args, i). */
typedef struct {
    bt_real type;
    int64_t count;
    const void *x;
    uint64_t *sum;
} bt_checksum_args;

/* It is one-to-one in the element's bits, so any change to a single element changes the checksum.
 */
BT_INLINE uint64_t bt_checksum_term(const bt_checksum_args *args, int64_t i)
{
    uint64_t bits =
        args->type == BT_REAL_F32 ? ((const uint32_t *)args->x)[i] : ((const uint16_t *)args->x)[i];
    return bt_random_key(bits, (uint64_t)i);
}

size_t bt_sum_workspace(const bt_sum_args *args, bt_target target);
size_t bt_column_sum_workspace(const bt_column_sum_args *args, bt_target target);

#endif
