/* Nodes that take over the work of the node that reads their first output, or their activation.
 * Each function rewrites `producer` and returns true if it can, and the caller then drops `reader`.
 * The caller sees to it that the reader's other operands are ready before the producer, and that
 * the two are of one phase. The results have no gradient and cannot be sharded, cut or decoded. */
#ifndef BT_OPS_FUSIONS_H
#define BT_OPS_FUSIONS_H

#include "ops/ops.h"

/* `linear` takes a `rope` that is its output's only reader, or a `qk_norm_rope`, whose input it
 * still stores for other readers. */
bool bt_linear_take_rope(const bt_graph *g, bt_node *producer, const bt_node *reader);

/* `attention_backward` takes the `rope` that is its first output's only reader. */
bool bt_attention_take_rope(bt_node *producer, const bt_node *reader);

/* A gated GEMM in fp8, or a `norm`, takes the `quantize` that is the only reader of its input. That
 * value stays an output, but only as scratch memory. */
bool bt_linear_take_quantize(bt_node *producer, const bt_node *reader);
bool bt_norm_take_quantize(bt_node *producer, const bt_node *reader);

/* Has a concatenation read that operand in place, from the input of the `cut` that makes it, if
 * both work along one dim. The caller then drops that output of the cut. */
bool bt_concatenate_take_cut(bt_node *reader, int part, const bt_node *cut);

/* Makes `of_input` the node for both gradients of a layer that has few inputs, as LoRA's B has. The
 * caller sees to it that the two are of one layer, and then drops `of_weight`. */
bool bt_linear_join_gradients(const bt_node *of_weight, bt_node *of_input);

/* Makes a plain bf16 GEMM of a weight gradient store bf16, and changes its output's type. */
bool bt_linear_round_weight_gradient(bt_graph *g, bt_node *node);

/* Lets a gated GEMM save its activation's slopes, for a gradient GEMM that is the only reader of
 * the pre-activation. Both nodes stay. */
void bt_linear_share_slopes(bt_node *producer, bt_node *reader);

/* Has a `norm_backward` also output the amax of dx, which it returns; BT_NONE for another op. */
bt_value bt_norm_backward_give_amax(bt_graph *g, bt_node *node);

#endif
