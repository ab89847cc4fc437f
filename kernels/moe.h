/* Mixture of experts (MoE): top-k routing, and the experts' gated MLPs. It is dropless. Every
 * size is static, and how many tokens each expert has is known only on the device. */
#ifndef BT_KERNELS_MOE_H
#define BT_KERNELS_MOE_H

#include "kernels/launch.h"

enum { BT_MAX_EXPERTS = 1024, BT_MAX_TOP_K = 16, BT_MAX_EXPERT_GROUPS = 32 };

/* A token's scores are the softmax of its logits. It chooses the `top_k` experts of greatest score,
 * in falling order and the lower index first among equals. Its gates are their scores over their
 * sum, times `gate_scale`. */
typedef struct {
    bt_real type;
    int64_t batch, sequence, experts, top_k;
    const void *logits; /* [batch, sequence, experts] */
    float *gates;       /* [batch, sequence, top_k] */
    int32_t *choices;   /* [batch, sequence, top_k] */
    float *load;        /* [batch, experts]: how many of a sample's tokens chose the expert */
    float *importance;  /* [batch, experts]: score / all scores, summed over a sample's tokens */

    bool unnormalized; /* the gates are not divided by their sum: norm_topk_prob is false */
    bool sigmoid;      /* the scores are sigmoids, and 1e-20 is added to their sums */
    const float *bias; /* NULL, or [experts]: added to the scores for the choice alone */
    /* DeepSeek-V3's group-limited routing, or 0: the experts form `groups` equal runs, and are
     * chosen from the `top_groups` whose best two scores, with the bias, have the greatest sum. */
    int64_t groups, top_groups;
    float gate_scale; /* routed_scaling_factor; 0 for 1 */
} bt_route_args;

BT_INLINE bool bt_route_is_grouped(const bt_route_args *args)
{
    return args->top_groups < args->groups;
}

BT_INLINE bt_fault bt_route_fault(const bt_route_args *args)
{
    if (args->experts > BT_MAX_EXPERTS || args->top_k > BT_MAX_TOP_K || args->top_k > args->experts)
        return "routing chooses at most 16 of at most 1024 experts";
    if (bt_route_is_grouped(args) &&
        (args->groups > BT_MAX_EXPERT_GROUPS || args->experts % args->groups ||
         args->experts / args->groups < 2 ||
         args->top_groups * (args->experts / args->groups) < args->top_k))
        return "grouped routing needs at most 32 equal groups of two or more experts, and top_k "
               "experts in the chosen groups";
    return NULL;
}

#define BT_ROUTE_EPSILON 1e-20f

typedef struct {
    bt_real type;
    int64_t batch, sequence, experts, top_k;
    const void *logits;
    const int32_t *choices;
    const float *d_gates;
    const float *d_importance; /* or NULL for zeros */
    void *d_logits;

    /* As in the forward pass. The bias and the groups act only through `choices`. */
    bool unnormalized, sigmoid;
    float gate_scale;
} bt_route_backward_args;

typedef enum {
    BT_EXPERT_SWIGLU,
    BT_EXPERT_CLAMPED_SWIGLU,
    BT_EXPERT_GEGLU_TANH,
} bt_expert_activation;

/* y[t] = addend[t] + the sum, over the choices c of token t in their order, of
 *     gates[t, c] * (down[e] * activation(up[e] * x[t] + up_bias[e]) + down_bias[e])
 * where e = choices[t, c] - first. The weights are those of `experts` experts from `first`; other
 * choices add nothing. */
typedef struct {
    bt_real type;
    bool tf32;
    int64_t tokens, width, hidden, top_k, first, experts;
    const void *x;          /* [tokens, width] */
    const float *gates;     /* [tokens, top_k] */
    const int32_t *choices; /* [tokens, top_k], distinct within a token */
    const void *up;         /* [experts, hidden, 2, width]: a gate_proj row, then an up_proj one */
    const void *down;       /* [experts, width, hidden] */
    /* NULL, or room for [tokens * top_k, hidden, 2]: the up-projections, in an order that only
     * the same back end's backward kernel knows. */
    void *saved;
    const void *addend;
    void *y;

    bt_expert_activation activation;
    float limit;            /* of clamped SwiGLU */
    const float *up_bias;   /* NULL, or [experts, hidden, 2] */
    const float *down_bias; /* NULL, or [experts, width] */

    /* With scales, `up` and `down` are plain copies from bt_quantize_args, of the weights as
     * matrices of `width` and of `hidden` columns. Every GEMM is then in fp8, and each of its other
     * operands has one scale for the rows of all experts. */
    const float *up_scale, *down_scale;
} bt_experts_args;

typedef struct {
    bt_experts_args forward; /* with no `saved`, the up-projections are recomputed; `y` is unused */
    const void *dy;
    void *dx;
    float *d_gates;       /* 0 for a choice that is not among these experts */
    float *d_up, *d_down; /* each may be NULL, for frozen experts */
    const float *d_up_addend, *d_down_addend;
    float *d_up_bias, *d_down_bias; /* each may be NULL */
    const float *d_up_bias_addend, *d_down_bias_addend;
    /* In fp8, the weights' transposed copies. `down` is then unused, and so is `up` with `saved`.
     */
    const uint8_t *up_transposed, *down_transposed;
    /* NULL, or [bt_experts_backward_rows, 2 * hidden]: where the up-projections' gradient is left.
     * A later call with no `dy` makes `d_up` from it, `x` and `choices`, and does nothing else. */
    void *d_pairs;
} bt_experts_backward_args;

/* A row for each choice, and those that pad each expert's. */
int64_t bt_experts_backward_rows(const bt_experts_args *args);

size_t bt_experts_workspace(const bt_experts_args *args, bt_target target);
size_t bt_experts_backward_workspace(const bt_experts_backward_args *args, bt_target target);

#endif
