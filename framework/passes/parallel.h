/* The passes that turn one device's graph into one rank's. They follow differentiation, so that
 * no collective needs a gradient rule. Each records a failure on the graph. */
#ifndef BT_PASSES_PARALLEL_H
#define BT_PASSES_PARALLEL_H

#include "comm/mesh.h"
#include "graph/graph.h"

/* A chunk's boundary ports. The first chunk receives no activation and sends no gradient; the
 * last, the reverse. */
typedef enum {
    BT_ACTIVATION_IN,
    BT_ACTIVATION_OUT,
    BT_GRADIENT_IN,
    BT_GRADIENT_OUT,
    BT_BOUNDARY_COUNT,
} bt_boundary;

const char *bt_boundary_name(bt_boundary boundary);

/* Keeps the nodes and ports of one of the pipeline's chunks. */
void bt_cut_chunk(bt_graph *g, int chunk, int chunks);

/* Splits values along the data, context and tensor axes by their roles, and adds the collectives
 * that ops then need. Gradients and other running totals are left as partial sums. */
void bt_shard(bt_graph *g, const bt_mesh *mesh);

/* Keeps only this rank's experts, and exchanges tokens with the ranks that have the others. */
void bt_shard_experts(bt_graph *g, const bt_mesh *mesh);

/* ZeRO 2 and 3: keeps only a replica's share of each matrix's gradient, and then of the matrix. */
void bt_shard_storage(bt_graph *g, const bt_mesh *mesh);

/* Sums the matrices' gradients over the replicas, and lets that and ZeRO's collectives run beside
 * the computation. It comes last, since it fixes the order of the nodes. */
void bt_overlap(bt_graph *g, const bt_mesh *mesh);

#endif
