/* Master weights that are stored as their compute copy and a remainder, in graphs. */
#ifndef BT_OPS_SPLIT_MASTER_H
#define BT_OPS_SPLIT_MASTER_H

#include "ops/ops.h"

typedef struct {
    bt_value compute_copy, remainder; /* bf16, and i32 words */
} bt_split_weights;

bt_value bt_join_master(bt_graph *g, bt_split_weights split);
bt_split_weights bt_split_master(bt_graph *g, bt_value master);

/* If a node from `first_node` on made `master` by an AdamW step on the join of `before`, and
 * nothing reads it, has that node work on the split weights in place. Otherwise it is
 * bt_split_master. */
bt_split_weights bt_split_updated_master(bt_graph *g, size_t first_node, bt_split_weights before,
                                         bt_value master);

#endif
