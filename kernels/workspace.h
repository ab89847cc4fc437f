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

/* Hands out the parts of a workspace. With no `start`, it only counts them. */
typedef struct {
    char *start;
    size_t taken;
} bt_workspace;

BT_INLINE void *bt_workspace_take(bt_workspace *workspace, int64_t bytes)
{
    void *part = workspace->start ? workspace->start + workspace->taken : NULL;
    workspace->taken += bt_round_up(bytes, 256);
    return part;
}

/* The launch whose workspace is what has not been taken. */
BT_INLINE bt_launch bt_workspace_rest(const bt_workspace *workspace, const bt_launch *launch)
{
    bt_launch rest = *launch;
    rest.workspace = workspace->start + workspace->taken;
    return rest;
}

/* Slices of rows: enough to fill a GPU when the rows are narrow. */
BT_INLINE int64_t bt_column_sum_parts(const bt_column_sum_args *args)
{
    return bt_least(bt_least(bt_ceil_div(args->rows, 64), 256), bt_ceil_div(1 << 18, args->width));
}

/* The column sum that gives a GEMM's a_sums. */
BT_INLINE bt_column_sum_args bt_gemm_a_sums(const bt_gemm_args *args)
{
    bt_column_sum_args sums = {args->type,     args->k,      args->m,
                               args->a.stride, args->a.data, args->a_sums_addend,
                               args->a_sums};
    return sums;
}

/* The array whose `maximum` a GEMM takes, and its length. */
BT_INLINE const void *bt_gemm_amax_source(const bt_gemm_args *args, int64_t *count)
{
    const bool activates = args->epilogue == BT_EPILOGUE_ACTIVATE;
    const int64_t spread = bt_inputs_per_output(args->function);
    *count = activates ? args->m * args->n / spread : args->m * args->n * spread;
    return activates ? args->activated : args->out;
}

/* Whether Hopper may do an fp32 GEMM as 3xTF32. With a shorter k that would be less
 * exact than plain fp32 sums, and with fewer rows it would not repay the copy of `b`. */
BT_INLINE bool bt_gemm_is_3xtf32(const bt_gemm_args *args)
{
    return bt_gemm_operand_bytes(args) == 4 && !args->tf32 && args->k >= 512 && args->m >= 256;
}

/* The rows of the k-major copy that Hopper makes of an fp32 `b`, or 0 if it makes none. */
BT_INLINE int64_t bt_gemm_copy_rows(const bt_gemm_args *args)
{
    if (bt_gemm_is_3xtf32(args))
        return 2 * bt_round_up(args->n, 128);
    return args->type == BT_REAL_F32 && args->tf32 && !args->b.k_major ? bt_round_up(args->n, 64)
                                                                       : 0;
}

BT_INLINE int64_t bt_gemm_copy_stride(const bt_gemm_args *args)
{
    return bt_round_up(args->k, 32);
}

#endif
