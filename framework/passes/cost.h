/* What a node costs. The scheduler and the pipeline's cut use nominal rates, so that a program does
 * not depend on where it was compiled; the planner uses those of the job's GPU. */
#ifndef BT_PASSES_COST_H
#define BT_PASSES_COST_H

#include "comm/mesh.h"
#include "graph/graph.h"

typedef struct {
    double flops; /* of a compute-bound op: those of a large GEMM that takes as long */
    double bytes; /* that a memory-bound op moves */
} bt_cost;

bt_cost bt_node_cost(const bt_graph *g, const bt_node *node);

/* How many times as long a GPU's GEMM takes as in bf16. A node's cost has fp8's gain already. */
double bt_precision_slowdown(bt_precision precision);

/* On an H100. */
double bt_nominal_seconds(const bt_graph *g, bt_cost cost);
double bt_nominal_collective_seconds(const bt_graph *g, const bt_mesh *mesh, const bt_node *node);
double bt_nominal_transfer_seconds(const bt_mesh *mesh, double bytes); /* between pipeline stages */

#endif
