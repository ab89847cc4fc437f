/* A mixture of experts: routing, and the experts' SwiGLU networks. No token is dropped. Every size
 * is fixed, and how many rows each expert has is known only on the device. */
#ifndef BT_KERNELS_MOE_H
#define BT_KERNELS_MOE_H

#include "kernels/launch.h"

enum { BT_MAX_EXPERTS = 256, BT_MAX_TOP_K = 8 };

/* With p the softmax of a token's logits, it chooses the `top_k` experts of greatest logit, in
 * falling order and the lower index first among equals. Its gates are their p over their sum. */
typedef struct {
    bt_real type;
    int64_t batch, sequence, experts, top_k;
    const void *logits; /* [batch, sequence, experts] */
    float *gates;       /* [batch, sequence, top_k] */
    int32_t *choices;   /* [batch, sequence, top_k] */
    float *load;        /* [batch, experts]: how many of a sample's tokens chose the expert */
    float *importance;  /* [batch, experts]: p, summed over a sample's tokens */
} bt_route_args;

typedef struct {
    bt_real type;
    int64_t batch, sequence, experts, top_k;
    const void *logits;
    const int32_t *choices;
    const float *d_gates;
    const float *d_importance; /* or NULL for zeros */
    void *d_logits;
} bt_route_backward_args;

/* y[t] = addend[t] + the sum, over the choices c of token t in their order, of
 * gates[t, c] * down[e] * swiglu(up[e] * x[t]), where e = choices[t, c] - first.
 * The weights are those of `experts` experts from `first`; other choices add nothing. */
typedef struct {
    bt_real type;
    bool tf32;
    int64_t tokens, width, hidden, top_k, first, experts;
    const void *x;          /* [tokens, width] */
    const float *gates;     /* [tokens, top_k] */
    const int32_t *choices; /* [tokens, top_k], distinct within a token */
    const void *up;         /* [experts, hidden, 2, width]: a gate's row, then its value's */
    const void *down;       /* [experts, width, hidden] */
    /* NULL, or room for [tokens * top_k, hidden, 2]: the first products, in an order that only
     * the same back end's backward kernel knows. */
    void *saved;
    const void *addend;
    void *y;
} bt_experts_args;

typedef struct {
    bt_experts_args forward; /* with no `saved`, the first products are made again; `y` is unused */
    const void *dy;
    void *dx;
    float *d_gates; /* 0 for a choice that is not among these experts */
    float *d_up, *d_down;
    const float *d_up_addend, *d_down_addend;
} bt_experts_backward_args;

size_t bt_experts_workspace(const bt_experts_args *args, bt_target target);
size_t bt_experts_backward_workspace(const bt_experts_backward_args *args, bt_target target);

#endif
