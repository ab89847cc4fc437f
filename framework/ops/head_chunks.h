/* The ops of the LM head take a chunk of rows at a time, so that the logits are never whole in
 * memory. Their signatures have rows [A], hidden_size [d] and the vocabulary [v]. */
#ifndef BT_OPS_HEAD_CHUNKS_H
#define BT_OPS_HEAD_CHUNKS_H

#include "ops/ops.h"

enum { BT_HEAD_HIDDEN, BT_HEAD_WEIGHT, BT_HEAD_TARGETS };

/* Their first attributes, which are all 0 unless the vocabulary is sharded. */
enum { BT_HEAD_FIRST_CLASS, BT_HEAD_ALL_CLASSES, BT_HEAD_AXIS, BT_HEAD_PARTS, BT_HEAD_ATTRIBUTES };
#define BT_HEAD_SHARD_ATTRIBUTES "first:integer classes:integer axis:integer parts:integer"

bool bt_head_take_shard(bt_node *node, const bt_split *split);

int64_t bt_head_chunk_rows(const bt_call *call);

/* The kernel's arguments for the chunk from row `first`. The output `d_head` adds to the node's
 * fused residual. */
bt_head_loss_args bt_head_chunk(const bt_call *call, int64_t first, void *d_hidden, int d_head);

enum { BT_NO_OUTPUT = -1 };

#endif
