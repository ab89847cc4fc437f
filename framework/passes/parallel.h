/* The parallelism passes, which turn one device's graph into one rank's. They follow autodiff, so
 * that no collective needs a gradient rule. Each records a failure on the graph. */
#ifndef BT_PASSES_PARALLEL_H
#define BT_PASSES_PARALLEL_H

#include "comm/mesh.h"
#include "graph/graph.h"

/* What a model chunk sends and receives. The first chunk receives no activation and sends no
 * gradient; the last, the reverse. */
typedef enum {
    BT_ACTIVATION_IN,
    BT_ACTIVATION_OUT,
    BT_GRADIENT_IN,
    BT_GRADIENT_OUT,
    BT_BOUNDARY_COUNT,
} bt_boundary;

const char *bt_boundary_name(bt_boundary boundary);

/* Pipeline parallelism: keeps the nodes, inputs and outputs of one model chunk. */
void bt_cut_chunk(bt_graph *g, int chunk, int chunks);

/* Data, context, tensor and sequence parallelism: shards values by their roles, and adds the
 * collectives that ops then need. Gradients and other accumulators are left as partial sums. */
void bt_shard(bt_graph *g, const bt_mesh *mesh);

/* Expert parallelism: keeps only this rank's experts, and exchanges tokens with the ranks that have
 * the others. */
void bt_shard_experts(bt_graph *g, const bt_mesh *mesh);

/* ZeRO 2 shards each matrix's gradient among the replicas, and ZeRO 3 (FSDP) the matrix too. */
void bt_shard_storage(bt_graph *g, const bt_mesh *mesh);

/* Reduces the matrices' gradients over the replicas, and overlaps that and ZeRO's collectives with
 * compute. It comes last, since it fixes the order of the nodes. */
void bt_overlap(bt_graph *g, const bt_mesh *mesh);

#endif
