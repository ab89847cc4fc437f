/* Differentiable operations. Operands must agree in size and in role. */
#ifndef BLUTRAIN_OPS_H
#define BLUTRAIN_OPS_H

#include "blutrain/graph.h"

bt_value bt_constant(bt_graph *g, double value); /* an fp32 scalar */
bt_value bt_add(bt_graph *g, bt_value a, bt_value b);
bt_value bt_cast(bt_graph *g, bt_value x, bt_dtype dtype); /* between BT_F32 and BT_BF16 */

/* x [rows..., in...] times weight [out..., in...], plus an fp32 bias [out...] or BT_NONE, gives
 * [rows..., out...]. `in` is the last `contracted` dims. */
bt_value bt_affine(bt_graph *g, bt_value x, bt_value weight, bt_value bias, int contracted);

/* BT_SWIGLU takes a last dim of 2, the gate and then the value, and removes it. */
typedef enum { BT_GELU_TANH, BT_GELU, BT_RELU, BT_SWIGLU } bt_activation;
bt_value bt_nonlinearity(bt_graph *g, bt_value x, bt_activation activation);

/* Over the last dim, with an fp32 gain and bias. The bias may be BT_NONE. */
bt_value bt_layer_norm(bt_graph *g, bt_value x, bt_value gain, bt_value bias, double epsilon);
bt_value bt_rms_norm(bt_graph *g, bt_value x, bt_value gain, double epsilon);

/* The rows of table [entries, width] that the BT_I32 ids name. */
bt_value bt_embedding(bt_graph *g, bt_value table, bt_value ids);

/* Over [batch, ...]; does nothing outside training. The mask depends on the seed, the step, the
 * sample, and `name` within the current scope. */
bt_value bt_dropout(bt_graph *g, const char *name, bt_value x, double rate);

/* Queries, keys and values travel as one tensor, so that one product makes them:
 * [batch, seq, kv heads, group + 2, head width] holds each head's queries, its key, its value. */

/* Rotates queries and keys by their BT_I32 positions, pairing element i with i + width / 2. */
bt_value bt_rope(bt_graph *g, bt_value qkv, bt_value positions, double base);

/* Gives [batch, seq, kv heads, group, head width]. */
typedef enum { BT_MASK_NONE, BT_MASK_CAUSAL } bt_mask;
bt_value bt_attention(bt_graph *g, bt_value qkv, bt_mask mask, double dropout);

/* scale times the summed cross-entropy of the logits hidden * head^T, which are never whole in
 * memory. Negative BT_I32 targets do not count. `scale` is an fp32 scalar with no gradient. */
bt_value bt_head_loss(bt_graph *g, bt_value hidden, bt_value head, bt_value targets,
                      bt_value scale);

#endif
