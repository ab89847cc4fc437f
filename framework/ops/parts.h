/* A tensor as equal runs of its memory, for passes that work on it a chunk at a time. The memory
 * planner lays the parts inside the whole, so neither op copies. */
#ifndef BT_OPS_PARTS_H
#define BT_OPS_PARTS_H

#include "ops/ops.h"

enum { BT_PARTS_MAX = 4 };

/* Appends the node that makes `part`, a value with no producer yet, of that run of `whole`. */
void bt_append_part(bt_graph *g, bt_value whole, int index, bt_value part);

/* Likewise the node that makes `whole` of its parts, of which the last may be BT_NONE. */
void bt_append_join(bt_graph *g, const bt_value parts[BT_PARTS_MAX], bt_value whole);

/* Where a node of `part` starts in its operand, in bytes. */
size_t bt_part_offset(const bt_node *node);

#endif
