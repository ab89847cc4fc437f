/* How a value lies across the ranks, and the collectives that change that. */
#ifndef BT_PASSES_LAYOUT_H
#define BT_PASSES_LAYOUT_H

#include "comm/mesh.h"
#include "graph/graph.h"

enum { BT_SHARDED_AXES = BT_AXIS_PIPELINE };
enum { BT_REPLICATED = -1, BT_PARTIAL = -2 };

/* Along each axis a value is replicated, a partial sum, or split along the dim of that number. */
typedef struct {
    int along[BT_SHARDED_AXES];
} bt_layout;

#define BT_WHOLE ((bt_layout){{BT_REPLICATED, BT_REPLICATED, BT_REPLICATED}})

/* The first rule that fits claims its axis. Where two axes split one dim, the earlier rule's cuts
 * first and the later one's cuts those parts. */
typedef struct {
    bt_role role;
    bt_axis axis;
} bt_rule;

extern const bt_rule bt_rules[];
extern const size_t bt_rule_count;

/* The layout that the rules give a tensor of this shape, along the axes whose bits are set. */
bt_layout bt_layout_by_roles(const bt_mesh *mesh, const bt_shape *whole, unsigned axes);

/* This rank's part. Parts differ by at most one, the larger ones first. */
bt_shard_extent bt_layout_extent(const bt_mesh *mesh, const bt_shape *whole, bt_layout layout);
bt_shape bt_layout_shape(const bt_mesh *mesh, const bt_shape *whole, bt_layout layout);

/* Adds the collectives that take x, a part of a tensor of shape `whole`, to another layout. */
bt_value bt_layout_convert(bt_graph *g, const bt_mesh *mesh, bt_value x, const bt_shape *whole,
                           bt_layout from, bt_layout to);

#endif
