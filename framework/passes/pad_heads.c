/* A GPU's attention kernels move 16 bytes at a time, and take some forty times as long for heads
 * that are not made of such pieces. Zeros add nothing to a score or to a gradient, and the node
 * keeps its scale, so padding changes only rounding. */
#include <stdlib.h>

#include "ops/ops.h"
#include "passes/passes.h"

enum { ALIGNMENT = 8, HEAD_DIM = 4 };

static bool is_bf16_attention(const bt_node *node)
{
    const bt_op *op = node->op;
    return (op == &bt_op_attention || op == &bt_op_attention_backward ||
            op == &bt_op_attention_unpacked || op == &bt_op_attention_unpacked_backward) &&
           node->shared_dtype == BT_BF16;
}

/* The elements that the tensor's heads lack. The other tensors of attention have fewer dims. */
static int64_t padding_of(const bt_graph *g, bt_value value)
{
    const bt_shape shape = bt_shape_of(g, value);
    return shape.rank > HEAD_DIM ? -shape.dims[HEAD_DIM].size & (ALIGNMENT - 1) : 0;
}

static bt_value pad(bt_graph *g, bt_value x)
{
    bt_shape missing = bt_shape_of(g, x);
    missing.dims[HEAD_DIM].size = padding_of(g, x);
    return bt_concatenate(g, x, bt_full(g, BT_BF16, missing, 0), HEAD_DIM);
}

/* `padded` is by value, so the backward pass reads the operands that the forward pass padded. */
static void append_padded(bt_graph *g, bt_node node, bt_value *padded)
{
    const bt_node own = node;
    for (int i = 0; i < BT_MAX_OPERANDS; i++) {
        if (padding_of(g, own.in[i]) && !padded[own.in[i]])
            padded[own.in[i]] = pad(g, own.in[i]);
        node.in[i] = padded[own.in[i]] ? padded[own.in[i]] : own.in[i];
    }
    for (int i = 0; i < BT_MAX_OUTPUTS; i++) {
        if (!padding_of(g, own.out[i]))
            continue;
        bt_type type = *bt_type_of(g, own.out[i]);
        type.shape.dims[HEAD_DIM].size += padding_of(g, own.out[i]);
        node.out[i] = bt_value_create(g, type);
    }
    bt_graph_append(g, node);
    for (int i = 0; i < BT_MAX_OUTPUTS; i++) {
        if (node.out[i] == own.out[i] ||
            !bt_cut(g, node.out[i], HEAD_DIM, bt_shape_of(g, own.out[i]).dims[HEAD_DIM].size).first)
            continue;
        bt_node *cut = &g->nodes.items[g->nodes.count - 1];
        cut->out[0] = own.out[i];
        cut->out[1] = BT_NONE;
    }
}

void bt_pad_heads(bt_graph *g)
{
    bt_value *padded = calloc(g->types.count, sizeof *padded);
    if (!padded) {
        bt_graph_fail_allocation(g);
        return;
    }
    const struct bt_origin outside = g->origin;
    bt_node_list nodes = bt_graph_take_nodes(g);
    BT_EACH(node, nodes) {
        g->origin = node->origin;
        if (is_bf16_attention(node))
            append_padded(g, *node, padded);
        else
            bt_graph_keep(g, node);
    }
    g->origin = outside;
    bt_graph_recycle_nodes(g, nodes);
    free(padded);
}
