/* How the CUDA kernels divide their work, as far as it decides the size of a workspace. It
 * depends on the sizes alone, since it also fixes the order of sums. */
#ifndef BT_KERNELS_WORKSPACE_H
#define BT_KERNELS_WORKSPACE_H

#include "kernels/gemm.h"
#include "kernels/reduce.h"

enum {
    BT_SUM_PARTS = 1024,
    BT_NORM_PARTS = 132,     /* one for each multiprocessor of an H100 */
    BT_EMBEDDING_PIECE = 32, /* sorted rows that one block adds up */
};

BT_INLINE int64_t bt_least(int64_t a, int64_t b)
{
    return a < b ? a : b;
}

/* Slices of rows: enough to fill a GPU when the rows are narrow. */
BT_INLINE int64_t bt_column_sum_parts(const bt_column_sum_args *args)
{
    return bt_least(bt_least(bt_ceil_div(args->rows, 64), 256), bt_ceil_div(1 << 18, args->width));
}

/* The column sum that gives a product's a_sums. */
BT_INLINE bt_column_sum_args bt_gemm_a_sums(const bt_gemm_args *args)
{
    bt_column_sum_args sums = {args->type,     args->k,      args->m,
                               args->a.stride, args->a.data, args->a_sums_addend,
                               args->a_sums};
    return sums;
}

/* Hopper's tensor cores read a tf32 `b` only when it is k-major. */
BT_INLINE bool bt_gemm_transposes_b(const bt_gemm_args *args)
{
    return args->type == BT_REAL_F32 && args->tf32 && !args->b.k_major;
}

BT_INLINE int64_t bt_gemm_transposed_stride(const bt_gemm_args *args)
{
    return bt_round_up(args->k, 32);
}

#endif
