/* Muon's Newton-Schulz iteration, on a batch of large bf16 matrices of one shape. */
#ifndef BT_KERNELS_NEWTON_SCHULZ_H
#define BT_KERNELS_NEWTON_SCHULZ_H

#include "kernels/gemm.h"

enum { BT_NEWTON_SCHULZ_ITERATIONS = 5, BT_NEWTON_SCHULZ_BATCH = 6 };

/* The odd polynomial that an iteration applies to each singular value. */
#define BT_NEWTON_SCHULZ_LINEAR 3.4445
#define BT_NEWTON_SCHULZ_CUBIC (-4.7750)
#define BT_NEWTON_SCHULZ_QUINTIC 2.0315

/* y = scale * the iteration of x * inverse_norm, for each matrix of each member. A y may be its x.
 */
typedef struct {
    int members;
    int64_t matrices;      /* of a member, such as its experts */
    int64_t rows, columns; /* multiples of 8 */
    const void *x[BT_NEWTON_SCHULZ_BATCH];
    const float *inverse_norms[BT_NEWTON_SCHULZ_BATCH];
    void *y[BT_NEWTON_SCHULZ_BATCH];
    float scale;
} bt_newton_schulz_args;

/* The workspace's 16-bit buffers. On a GPU each has room for all the batch's matrices. */
typedef struct {
    void *matrices[2], *squares[4];
    size_t bytes; /* of them all */
} bt_newton_schulz_buffers;

/* With no `workspace` it only counts. */
bt_newton_schulz_buffers
bt_newton_schulz_buffers_in(void *workspace, const bt_newton_schulz_args *args, bt_target target);
size_t bt_newton_schulz_workspace(const bt_newton_schulz_args *args, bt_target target);

/* The plain iteration in bf16, one matrix at a time, from a back end's kernels. */
bt_fault bt_newton_schulz_by_gemms(const bt_newton_schulz_args *args, const bt_launch *launch,
                                   bt_target target,
                                   bt_fault (*gemm)(const bt_gemm_args *, const bt_launch *),
                                   bt_fault (*scale)(const bt_scale_args *, const bt_launch *));

#endif
