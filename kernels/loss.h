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

/* Vocabulary-parallel cross-entropy: the same in two steps, where each of `parts` ranks holds the
 * `classes` from its own `first`. */

/* logsumexp[i] = ln of the sum of exp(logits[i]). */
typedef struct {
    bt_real type;
    int64_t rows, classes, stride;
    const void *logits;
    float *logsumexp;
} bt_logsumexp_args;

/* A row's loss goes to the part that holds its target, and is 0 on the others. */
typedef struct {
    bt_cross_entropy_args part;
    int64_t first, parts;
    const float *logsumexp; /* [parts, rows] */
} bt_split_cross_entropy_args;

BT_INLINE float bt_joint_logsumexp(const bt_split_cross_entropy_args *args, int64_t row)
{
    const float *logsumexp = args->logsumexp + row;
    float largest = logsumexp[0], sum = 0;
    for (int64_t part = 1; part < args->parts; part++)
        largest = fmaxf(largest, logsumexp[part * args->part.rows]);
    for (int64_t part = 0; part < args->parts; part++)
        sum += expf(logsumexp[part * args->part.rows] - largest);
    return largest + logf(sum);
}

/* The parts of each token's log-probability, from the `classes` logits that begin at class `first`.
 * With z = soft_cap * tanh(logit / soft_cap), or the logit itself for a cap of 0, logsumexp[i] is
 * that of row i's z, and target_logits[i] = z[targets[i] - first], or 0 if the row has no such. */
typedef struct {
    bt_real type;
    int64_t rows, classes, stride, first;
    float soft_cap;
    void *logits;
    const int32_t *targets;
    float *logsumexp, *target_logits;
    const int32_t *used_rows; /* NULL, or the rows from this one on are left alone */
} bt_log_probs_args;

/* d_logits = (exp(z - logsumexp) * d_logsumexp + one-hot * d_target_logits) times z's slope. The
 * elements between `classes` and `stride` hold anything, and may be overwritten. */
typedef struct {
    bt_log_probs_args forward; /* `logsumexp` is an input, over all shards; no `target_logits` */
    const float *d_logsumexp, *d_target_logits; /* each may be NULL for zeros */
    void *d_logits;                             /* laid out as the logits, which it may be */
} bt_log_probs_backward_args;

/* The parts of each row's KL(teacher || student) = gap + logsumexp - teacher_logsumexp. With z and
 * t the student's and the teacher's logits, soft-capped and then times `scale`, gap is the sum of
 * softmax(t) * (t - z). With no classes, it is 0 and both logsumexps are -FLT_MAX. */
typedef struct {
    bt_real type;
    int64_t rows, classes, stride;
    float scale, soft_cap, teacher_soft_cap;
    void *logits;
    const void *teacher_logits;
    float *gap, *logsumexp, *teacher_logsumexp;
} bt_kl_divergence_args;

/* Overwrites the student's logits by (softmax(z) * d_logsumexp - softmax(t) * d_gap) times z's
 * slope, and the rest of each row's stride by zeros. */
typedef struct {
    bt_kl_divergence_args forward; /* the logsumexps are inputs, over all shards; no `gap` */
    const float *d_gap, *d_logsumexp;
} bt_kl_divergence_backward_args;

#endif
