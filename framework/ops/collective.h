/* Collectives. Only passes and the update program add them: no model does. */
#ifndef BT_OPS_COLLECTIVE_H
#define BT_OPS_COLLECTIVE_H

#include "ops/ops.h"

enum { BT_NO_DIM = -1 };

/* A collective along one axis of the mesh. Its input is cut along `scattered`, and its output
 * joined along `gathered`. Along dim 0 the larger side is taken as a flat vector, padded with zeros
 * to divide evenly. */
typedef struct {
    const bt_op *op; /* of ops/collective.c */
    bt_axis axis;
    int scattered, gathered; /* or BT_NO_DIM */
    int sequence_blocks; /* above 1, a sequence is so many blocks, each cut or joined on its own */
    bool in_bf16;        /* a sum of fp32 numbers that travel in bf16 */
} bt_collective;

/* Every collective's attributes start with these. A tensor that is cut along an inner dim is `rows`
 * runs of every part in turn. */
enum { BT_COLLECTIVE_AXIS, BT_COLLECTIVE_PARTS, BT_SCATTERED_ROWS, BT_GATHERED_ROWS };

/* Adds the collective, giving a value of `shape`. Along an axis of one rank it gives x itself. */
bt_value bt_communicate(bt_graph *g, const bt_mesh *mesh, bt_collective collective, bt_value x,
                        bt_shape shape);

bt_value bt_all_reduce(bt_graph *g, const bt_mesh *mesh, bt_axis axis, bt_value x);

/* Whether the node only communicates. */
bool bt_node_is_collective(const bt_node *node, bt_axis *axis);

/* What a rank sends in it, with ring collectives. Not for the ops of ops/dispatch.h. */
double bt_collective_bytes_sent(const bt_graph *g, const bt_mesh *mesh, const bt_node *node);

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

/* HSDP under ZeRO 1: sums this replica's shard of x, in place, over the shard groups. */
bt_value bt_all_reduce_own_shard(bt_graph *g, const bt_mesh *mesh, bt_axis replicas, bt_value x);

#endif
