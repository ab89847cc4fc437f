/* Batches of the op that bt_orthogonalise gives a large bf16 matrix in an update. */
#ifndef BT_OPS_NEWTON_SCHULZ_H
#define BT_OPS_NEWTON_SCHULZ_H

#include "ops/ops.h"

/* How many matrices of that size a batch may take, from 1 to BT_NEWTON_SCHULZ_BATCH. */
int bt_newton_schulz_batch(int64_t elements);

/* The graph ends with the updates of `count` buckets, which begin at the nodes `starts`. If each
 * has one such node, and they are alike, merges these: what preceded any of them now precedes all.
 */
void bt_batch_newton_schulz(bt_graph *g, const size_t *starts, int count);

#endif
