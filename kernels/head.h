/* Fused linear cross-entropy: the LM head with its loss and gradients, for a chunk of rows. */
#ifndef BT_KERNELS_HEAD_H
#define BT_KERNELS_HEAD_H

#include "kernels/gemm.h"
#include "kernels/loss.h"

/* The cross-entropy of the logits hidden x head^T, as in bt_cross_entropy_args. The gradients are
 * those of *scale times the sum of the losses. */
typedef struct {
    bt_real type;
    bool tf32;
    int64_t rows, width, classes;
    const void *hidden, *head; /* [rows, width] and [classes, width] */
    const int32_t *targets;
    const float *scale;
    float *losses;
    void *d_hidden; /* or NULL */
    float *d_head;  /* or NULL */
    const float *d_head_addend;
    /* NULL, or `head` from bt_quantize_args. A back end may then make the logits in fp8. */
    const uint8_t *head_plain;
    const float *head_scale;
} bt_head_loss_args;

/* The elements between two rows of logits. */
BT_INLINE int64_t bt_logit_stride(int64_t classes)
{
    return bt_round_up(classes, 64);
}

/* Mostly the logits. */
size_t bt_head_loss_workspace(const bt_head_loss_args *args, bt_target target);

/* For back ends: the plain way to do it, over the logits at the start of the workspace. */
typedef struct {
    bt_gemm_args logits;
    bt_cross_entropy_args entropy;
    bt_gemm_args d_hidden, d_head; /* wanted if they have an `out` */
    void *spare;                   /* on a GPU, room for a copy of hidden and two floats a row */
    bt_launch launch;              /* with the GEMMs' own workspace */
} bt_head_steps;

bt_head_steps bt_head_steps_of(const bt_head_loss_args *args, const bt_launch *launch,
                               bt_target target);

bt_fault bt_head_steps_run(const bt_head_steps *steps,
                           bt_fault (*gemm)(const bt_gemm_args *, const bt_launch *),
                           bt_fault (*entropy)(const bt_cross_entropy_args *, const bt_launch *));

#endif
