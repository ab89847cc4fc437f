/* The builders of the ops that only decoding uses. */
#ifndef BT_OPS_DECODING_H
#define BT_OPS_DECODING_H

#include "ops/ops.h"

/* Samples a bt_sample_result from each row of logits, among its first `count`. `samples` holds a
 * bt_sample_options for each row. */
bt_value bt_sample(bt_graph *g, bt_value logits, bt_value samples, int64_t count);

/* Turns a linear layer's forward node into a skinny GEMM, for weights that never change, and is
 * false for any other node. With `packed`, its weight is to have bt_packed_type(). */
bool bt_make_skinny(bt_node *node, bool packed);

/* Words that hold a matrix in MXFP4: its codes, and then its exponents. */
bt_type bt_packed_type(int64_t elements);

#endif
