/* Collectives. Only passes and the update program add them: no model does. */
#ifndef BT_OPS_COLLECTIVE_H
#define BT_OPS_COLLECTIVE_H

#include "ops/ops.h"

enum { BT_NO_DIM = -1 };

/* A collective along one axis of the mesh. Its input is cut along `scattered`, and its output
 * joined along `gathered`. Along dim 0 the larger side is taken as a flat vector, padded with zeros
 * to divide evenly. */
typedef struct {
    const bt_op *op; /* all_reduce, reduce_scatter, all_gather, all_to_all or own_part */
    bt_axis axis;
    int scattered, gathered; /* or BT_NO_DIM */
} bt_collective;

/* Adds the collective, giving a value of `shape`. Along an axis of one rank it gives x itself. */
bt_value bt_communicate(bt_graph *g, const bt_mesh *mesh, bt_collective collective, bt_value x,
                        bt_shape shape);

bt_value bt_all_reduce(bt_graph *g, const bt_mesh *mesh, bt_axis axis, bt_value x);

bool bt_node_is_collective(const bt_node *node, bt_axis *axis);

/* The axis along which ranks hold the same part of a parameter of that shape, within one shard
 * group of HSDP. */
bt_axis bt_replicas_of(const bt_mesh *mesh, const bt_shape *shape);

/* ZeRO's flat shards: their shape; a replica's shard of x (by own_part) or of its sum (by
 * reduce_scatter); and the all-gather that rebuilds the tensor. */
bt_shape bt_shard_shape(const bt_mesh *mesh, bt_axis replicas, const bt_shape *shape);
bt_value bt_take_shard(bt_graph *g, const bt_mesh *mesh, bt_axis replicas, const bt_op *op,
                       bt_value x);
bt_value bt_gather_shards(bt_graph *g, const bt_mesh *mesh, bt_axis replicas, bt_value shard,
                          bt_shape shape);

#endif
