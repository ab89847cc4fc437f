/* Most workspaces are needed only by the CUDA kernels. */
#include "kernels/workspace.h"

#include "kernels/decoding.h"
#include "kernels/embedding.h"
#include "kernels/norm.h"
#include "kernels/qk_norm_rope.h"

static size_t floats_on_gpu(int64_t count, bt_target target)
{
    return target == BT_TARGET_CUDA ? (size_t)count * sizeof(float) : 0;
}

size_t bt_sum_workspace(const bt_sum_args *args, bt_target target)
{
    (void)args;
    return floats_on_gpu(BT_SUM_PARTS, target);
}

size_t bt_column_sum_workspace(const bt_column_sum_args *args, bt_target target)
{
    return floats_on_gpu(bt_column_sum_parts(args) * args->width, target);
}

size_t bt_norm_backward_workspace(const bt_norm_backward_args *args, bt_target target)
{
    return floats_on_gpu(2 * bt_least(args->rows, BT_NORM_PARTS) * args->width, target);
}

size_t bt_qk_norm_rope_backward_workspace(const bt_qk_norm_rope_backward_args *args,
                                          bt_target target)
{
    return floats_on_gpu(2 * args->forward.rope.width * BT_QK_NORM_PARTS, target);
}

/* Two arrays of 64-bit sort keys, and a row carried out of each piece. */
size_t bt_embedding_backward_workspace(const bt_embedding_backward_args *args, bt_target target)
{
    int64_t pieces = bt_ceil_div(args->count, BT_EMBEDDING_PIECE);
    return floats_on_gpu(4 * args->count + pieces * args->width, target);
}

/* A GEMM that needs separate a_sums is not one that copies b. */
size_t bt_gemm_workspace(const bt_gemm_args *args, bt_target target)
{
    if (bt_gemm_is_fp8(args) && target == BT_TARGET_CPU)
        return (args->m + args->n) * args->k * bt_real_bytes(args->type);
    bt_column_sum_args sums = bt_gemm_a_sums(args);
    size_t for_sums = args->a_sums ? bt_column_sum_workspace(&sums, target) : 0;
    size_t for_b = floats_on_gpu(bt_gemm_copy_rows(args) * bt_gemm_copy_stride(args), target);
    return for_sums > for_b ? for_sums : for_b;
}

size_t bt_skinny_gemm_workspace(const bt_skinny_gemm_args *args, bt_target target)
{
    const bt_gemm_args *matmul = &args->matmul;
    bt_workspace unpacked = {0};
    if (args->exponents && !bt_skinny_gemm_unpacks_in_registers(matmul, target))
        bt_workspace_take(&unpacked, matmul->n * matmul->k * bt_real_bytes(matmul->type));
    return unpacked.taken + bt_gemm_workspace(matmul, target);
}
