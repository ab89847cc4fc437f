/* Optimizers. An update is graph code too, over flat fp32 vectors. */
#ifndef BLUTRAIN_OPTIM_H
#define BLUTRAIN_OPTIM_H

#include <stddef.h>

#include "blutrain/config.h"
#include "blutrain/graph.h"

bt_value bt_sum_of_squares(bt_graph *g, bt_value x);

/* The sum of squares of several vectors together, for the global gradient norm. It skips
 * BT_NONE. */
bt_value bt_total_of_squares(bt_graph *g, const bt_value *vectors, size_t count);

typedef struct {
    bt_value norm;   /* before clipping */
    bt_value factor; /* what brings the norm down to the limit */
} bt_clipping;

/* Gradient clipping by global norm. A limit of 0 only measures the norm. */
bt_clipping bt_clip_factor(bt_graph *g, bt_value sum_of_squares, double limit);

typedef struct {
    bt_value master, gradient, mean, square; /* the last two are exp_avg and exp_avg_sq */
    bt_value working;                        /* the compute copy in bf16, or BT_NONE */
    bt_value step; /* a BT_I64 scalar, which with the key seeds the rounding of bf16 moments */
} bt_adamw_state;

typedef struct {
    double beta1, beta2, epsilon, decay;
    int64_t key;
} bt_adamw_settings;

enum { BT_ADAMW_RATES = 3 };

/* The learning rate and the two bias corrections of a step, for the input `rates`. Steps count from
 * 1. */
void bt_adamw_rates(bt_adamw_settings settings, double lr, int64_t step,
                    float rates[BT_ADAMW_RATES]);

/* The state after an AdamW step on gradient * gradient_scale. The new gradient is zero. */
bt_adamw_state bt_adamw(bt_graph *g, bt_adamw_state state, bt_value rates, bt_value gradient_scale,
                        bt_adamw_settings settings);

/* weights * (1 - lr * decay) - lr * direction. */
bt_value bt_step_along(bt_graph *g, bt_value weights, bt_value direction, bt_value lr,
                       double decay);

/* Muon's Newton-Schulz orthogonalisation of a matrix whose last `contracted` dims are inputs: its
 * singular values are brought near to one, and then scaled to the size of AdamW's steps. Each
 * expert is a matrix of its own. */
bt_value bt_orthogonalise(bt_graph *g, bt_value matrix, int contracted);

enum { BT_OPTIMIZER_STATES = 4 };

/* One step on this rank's shard of a bucket of parameters, as flat fp32 vectors. An optimizer
 * replaces `weights` and `state`. Buckets are padded with elements whose weight, gradient and state
 * are 0, and must stay so. bt_metric of such a vector reports its mean over all trained weights. */
typedef struct bt_update {
    bt_value weights;
    bt_value gradient; /* summed over the ranks, and clipped */
    bt_value state[BT_OPTIMIZER_STATES];
    bt_value lr;         /* fp32 [1], after the schedule and the group's lr_scale */
    bt_value step;       /* a BT_I64 scalar, from 1 */
    double weight_decay; /* the group's */
    int contracted;      /* of a linear layer's matrix, how many of its last dims are inputs */

    /* For an optimizer that is one fused kernel, like AdamW. If it replaces unclipped_gradient by
     * zeros, or compute_copy by the new weights in bf16, the trainer skips that work. */
    bt_value unclipped_gradient, clip_factor, adamw_rates, compute_copy;
    int64_t rounding_key;

    /* For `of_matrices`: the whole matrix of which each rank has a shard, in the job's precision;
     * and this rank's shard of such a matrix. */
    bt_value (*gather_matrix)(bt_graph *g, const struct bt_update *update, bt_value shard);
    bt_value (*shard_matrix)(bt_graph *g, const struct bt_update *update, bt_value matrix);
    const struct bt_update_context *context; /* private to those two */
} bt_update;

/* `optimizer: {name: NAME}` takes model.library's `const bt_optimizer bt_optimizer_NAME`. */
typedef struct {
    size_t size; /* sizeof(bt_optimizer), which lets later versions add members */
    const char *name;
    /* The options hold the spec's betas, momentum and eps beside its own fields. */
    void (*update)(bt_graph *g, bt_update *update, const bt_config *options);
    const char *state[BT_OPTIMIZER_STATES]; /* names in checkpoints; each starts as zeros */
    const bt_field *fields;                 /* more keys of the spec's `optimizer` section */
    bool of_matrices; /* it takes the linear layers' matrices, and leaves the rest to AdamW */
    bool bf16_state;  /* it can work with `optimizer.state: bf16` */
} bt_optimizer;

#endif
