/* QK norm and RoPE in one pass over packed queries, keys and values. */
#ifndef BT_KERNELS_QK_NORM_ROPE_H
#define BT_KERNELS_QK_NORM_ROPE_H

#include "kernels/gemm.h"

/* RoPE of the RMSNorm of each query and key. A head's last rotated member is its key. */
typedef struct {
    bt_rope_args rope;
    float epsilon;
    const float *weights[2]; /* [width], of the queries' norm and of the keys' */
    float weight_offset;     /* added to both: Gemma's 1 + w */
} bt_qk_norm_rope_args;

typedef struct {
    bt_qk_norm_rope_args forward; /* its `y` is unused */
    const void *dy;
    void *dx; /* may be dy */
    float *d_weights[2];
    const float *d_weight_addends[2];
} bt_qk_norm_rope_backward_args;

/* The QKV projection, then RoPE of its output: rotation.rope.x is gemm.out. The GEMM stores whole
 * rows and has no addend. With no norm the `weights` are NULL, and rotation.rope.y is gemm.out too.
 */
typedef struct {
    bt_gemm_args gemm;
    bt_qk_norm_rope_args rotation;
} bt_gemm_rope_args;

/* The most GPU blocks that each leave partial sums of the two weight gradients. */
enum { BT_QK_NORM_PARTS = 528 };

size_t bt_qk_norm_rope_backward_workspace(const bt_qk_norm_rope_backward_args *args,
                                          bt_target target);

#endif
