/* The builders of the ops that only decoding uses. */
#ifndef BT_OPS_DECODING_H
#define BT_OPS_DECODING_H

#include "ops/ops.h"

/* Samples a bt_sample_result from each row of logits, among its first `count`. `samples` holds a
 * bt_sample_options for each row. */
bt_value bt_sample(bt_graph *g, bt_value logits, bt_value samples, int64_t count);

/* The prefix of the names of recurrent states, which are sized by slots and not by pages. */
#define BT_RECURRENT_STATE_PREFIX "recurrent_state."

/* For `decode` hooks: declares a state with one tensor of that type for each slot. Sets *before to
 * its graph input, and returns the value that overwrites it. */
bt_value bt_add_recurrent_state(bt_graph *g, bt_decode_inputs *inputs, bt_type type,
                                bt_value *before);

/* Turns a linear layer's forward node into a skinny GEMM, for weights that never change, and is
 * false for any other node. With `packed`, its weight is to have bt_packed_type(). */
bool bt_make_skinny(bt_node *node, bool packed);

/* Words that hold a matrix in MXFP4: its codes, and then its exponents. */
bt_type bt_packed_type(int64_t elements);

#endif
