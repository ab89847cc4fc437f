/* A value's sharding across the ranks, like DTensor's placements, and the collectives that reshard
 * it. */
#ifndef BT_PASSES_LAYOUT_H
#define BT_PASSES_LAYOUT_H

#include "comm/mesh.h"
#include "graph/graph.h"

enum { BT_SHARDED_AXES = BT_AXIS_PIPELINE };
enum { BT_REPLICATED = -1, BT_PARTIAL = -2 };

/* Along each axis a value is replicated, a partial sum, or sharded along the dim of that number. */
typedef struct {
    int along[BT_SHARDED_AXES];
} bt_layout;

#define BT_WHOLE ((bt_layout){{BT_REPLICATED, BT_REPLICATED, BT_REPLICATED}})

/* A sharding rule: the axis shards dims of that role. The first rule that fits takes its axis.
 * Where two axes shard one dim, the earlier rule cuts first and the later one cuts those shards. */
typedef struct {
    bt_role role;
    bt_axis axis;
} bt_rule;

extern const bt_rule bt_rules[];
extern const size_t bt_rule_count;

/* The layout that the rules give a tensor of this shape, along the axes whose bits are set. */
bt_layout bt_layout_by_roles(const bt_mesh *mesh, const bt_shape *whole, unsigned axes);

/* This rank's shard. Shards differ in size by at most one, the larger ones first. */
bt_shard_extent bt_layout_extent(const bt_mesh *mesh, const bt_shape *whole, bt_layout layout);
bt_shape bt_layout_shape(const bt_mesh *mesh, const bt_shape *whole, bt_layout layout);

/* Whether every rank's shard has the same shape. */
bool bt_layout_is_even(const bt_mesh *mesh, const bt_shape *whole, bt_layout layout);

/* Reshards x, a shard of a tensor of shape `whole`, by adding collectives. */
bt_value bt_layout_convert(bt_graph *g, const bt_mesh *mesh, bt_value x, const bt_shape *whole,
                           bt_layout from, bt_layout to);

/* The same where the tensor ranks shard each of a sequence's blocks on its own. A shard is then not
 * the run that its extent says, so no op may depend on that. */
typedef struct {
    const bt_mesh *mesh;
    const bt_shape *whole;
    int sequence_blocks;
} bt_resharding;

bt_value bt_reshard(bt_graph *g, bt_resharding how, bt_value x, bt_layout from, bt_layout to);

#endif
