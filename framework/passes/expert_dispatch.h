/* Expert parallelism's all-to-alls: they take each token to the ranks of its experts, and bring the
 * results back. */
#ifndef BT_PASSES_EXPERT_DISPATCH_H
#define BT_PASSES_EXPERT_DISPATCH_H

#include "passes/parallel.h"

static inline bool bt_holds_tokens(const bt_graph *g, bt_value value)
{
    return bt_shape_find(&bt_type_of(g, value)->shape, BT_ROLE_BATCH) == 0;
}

typedef struct bt_expert_dispatch bt_expert_dispatch;

/* NULL fails the graph. */
bt_expert_dispatch *bt_expert_dispatch_create(bt_graph *g, const bt_mesh *mesh, bool recomputes);
void bt_expert_dispatch_destroy(bt_expert_dispatch *d);

/* Takes every node of `experts` or `experts_backward` before it has its shard, and before any node
 * is appended. Decides how the forward pass is to save its rows. */
void bt_expert_dispatch_reserve(bt_expert_dispatch *d, const bt_node *node);

/* Appends a node of `experts` or `experts_backward` that has its shard, with its exchanges. */
void bt_expert_dispatch_append(bt_expert_dispatch *d, bt_node node);

#endif
