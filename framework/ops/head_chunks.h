/* The ops of the LM head take a chunk of rows at a time, so that the logits are never whole in
 * memory. Their signatures have rows [A], hidden_size [d] and the vocabulary [v]. */
#ifndef BT_OPS_HEAD_CHUNKS_H
#define BT_OPS_HEAD_CHUNKS_H

#include "ops/collective.h"
#include "ops/ops.h"

enum { BT_HEAD_HIDDEN, BT_HEAD_WEIGHT, BT_HEAD_TARGETS };
enum { BT_HEAD_LOSS_D_HEAD = 2 }; /* among the outputs of bt_op_head_loss */

/* Their first attributes, which are all 0 unless the vocabulary is sharded. */
enum { BT_HEAD_FIRST_CLASS, BT_HEAD_ALL_CLASSES, BT_HEAD_AXIS, BT_HEAD_PARTS, BT_HEAD_ATTRIBUTES };
#define BT_HEAD_SHARD_ATTRIBUTES "first:integer classes:integer axis:integer parts:integer"

bool bt_head_take_shard(bt_node *node, const bt_split *split);

int64_t bt_head_chunk_rows(const bt_call *call);

/* The kernel's arguments for the chunk from row `first`. The output `d_head` adds to the node's
 * fused residual. */
bt_head_loss_args bt_head_chunk(const bt_call *call, int64_t first, void *d_hidden, int d_head);

enum { BT_NO_OUTPUT = -1 };

/* A chunk's part of an fp32 vector with a number for each row, which may be NULL. */
static inline float *bt_from_row(void *vector, int64_t first)
{
    return vector ? (float *)vector + first : NULL;
}

/* For a sharded graph with memory to spare: has bt_label_log_probs keep its logits, which saves the
 * backward pass a GEMM. A graph that distils never holds whole logits, and is left as it is. */
void bt_keep_logits(bt_graph *g);

/* The soft cap of the model whose head this is, or 0. */
double bt_logit_cap_of(const bt_graph *g, bt_value head);

/* For `partition` hooks. The first all-gathers a node's output, which has a number for each row,
 * over the vocabulary's shards, as [parts, rows]. The second reduces such logsumexps to [1, rows].
 * The third makes a result of that shape the traced value `whole`. */
bt_value bt_head_gather(bt_graph *g, const bt_mesh *mesh, const bt_node *node, int output);
bt_value bt_head_joint_logsumexp(bt_graph *g, bt_value gathered);
void bt_head_finish(bt_graph *g, bt_value result, bt_value whole);

#endif
