/* What the passes need of the experts' ops. */
#ifndef BT_OPS_EXPERTS_H
#define BT_OPS_EXPERTS_H

#include "ops/ops.h"

/* Operands. The weights and biases are the up-projections'; the down-projections' are the next. */
enum {
    BT_EXPERTS_X,
    BT_EXPERTS_GATES,
    BT_EXPERTS_CHOICES,
    BT_EXPERTS_WEIGHTS,
    BT_EXPERTS_BIASES = 5,
    BT_EXPERTS_SAVED = 7, /* this and the next, of the backward pass */
    BT_EXPERTS_DY
};

/* The forward pass's output that becomes BT_EXPERTS_SAVED. */
enum { BT_EXPERTS_OUT_SAVED = 1 };

/* For estimates: at an even load, an expert rank gets `density` / ranks of the choices that its
 * node has room for. It is 1 where each row has all of its token's choices. */
double bt_experts_density(const bt_node *node);
void bt_experts_set_density(bt_node *node, double density);

/* The outputs of a `quantize` node. */
typedef struct {
    bt_value plain, transposed, scale;
} bt_fp8_copies;

/* Makes an `experts` or `experts_backward` node read its weights' copies, and multiply in fp8. */
void bt_experts_use_fp8(bt_node *node, bt_fp8_copies up, bt_fp8_copies down);

/* Appends an `experts_backward` node as two, of which the second makes only the gradient of the
 * up-projections' weights, and so can be put off. */
void bt_experts_split_up_gradient(bt_graph *g, bt_node backward);

#endif
