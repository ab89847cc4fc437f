/* A GPU's fast kernels move 16 bytes at a time. Rows that are not made of such pieces make a GEMM
 * several times as slow, and attention some forty times. So heads and an MLP's intermediate size
 * are padded with zeros, which add nothing to any product, and the results are cut back. Attention
 * keeps its scale, so only rounding changes. */
#include <stdlib.h>

#include "ops/ops.h"
#include "passes/passes.h"

enum {
    ALIGNMENT = 8,
    HEAD_DIM = 4,        /* of attention's tensors, whose others have fewer dims */
    HEAD_SIZE_MIN = 16,  /* only toy models have narrower ones */
    MLP_ALIGNMENT = 64,  /* a cache line, since the weights are copied anyway */
    MLP_SIZE_MIN = 256,  /* a narrower one takes little time either way */
    MLP_ROWS_MIN = 1024, /* for fewer, the weights' copies cost more than they save */
};

typedef struct {
    int dim;
    int64_t missing;
} padding;

typedef padding padding_rule(const bt_shape *shape);

static padding head_padding(const bt_shape *shape)
{
    const int64_t size = shape->rank > HEAD_DIM ? shape->dims[HEAD_DIM].size : 0;
    return (padding){HEAD_DIM, size >= HEAD_SIZE_MIN ? bt_round_up(size, ALIGNMENT) - size : 0};
}

static padding mlp_padding(const bt_shape *shape)
{
    const int dim = bt_shape_find(shape, BT_ROLE_FFN);
    const int64_t size = dim < 0 ? 0 : shape->dims[dim].size;
    const bool pays = size % ALIGNMENT != 0 && size >= MLP_SIZE_MIN;
    return (padding){dim, pays ? bt_round_up(size, MLP_ALIGNMENT) - size : 0};
}

/* A matrix from one intermediate size to another would need padding along both. */
static bool has_one_mlp_dim(const bt_graph *g, const bt_node *gemm)
{
    const bool is_gradient = gemm->op == &bt_op_linear_weight_gradient;
    const bt_shape weight = bt_shape_of(g, is_gradient ? gemm->out[0] : gemm->in[1]);
    int count = 0;
    for (int dim = 0; dim < weight.rank; dim++)
        count += weight.dims[dim].role == BT_ROLE_FFN;
    return count == 1;
}

/* NULL for a node that stays as it is. An activation only goes along with a padded GEMM. */
static padding_rule *rule_of(const bt_graph *g, const bt_node *node, const bt_value *padded)
{
    const bt_op *op = node->op;
    if (node->shared_dtype != BT_BF16)
        return NULL;
    if (op == &bt_op_attention || op == &bt_op_attention_backward ||
        op == &bt_op_attention_unpacked || op == &bt_op_attention_unpacked_backward)
        return head_padding;
    if (op == &bt_op_linear || op == &bt_op_linear_input_gradient ||
        op == &bt_op_linear_weight_gradient)
        return bt_node_extent(node, 'M') >= MLP_ROWS_MIN && has_one_mlp_dim(g, node) ? mlp_padding
                                                                                     : NULL;
    const bool is_element_wise = op == &bt_op_activation || op == &bt_op_activation_backward ||
                                 op == &bt_op_gated || op == &bt_op_gated_backward ||
                                 op == &bt_op_add;
    return is_element_wise && padded[node->in[0]] ? mlp_padding : NULL;
}

/* `padded` is by value, so the backward pass reads the activations that the forward pass padded.
 * Weights are padded for each use, as a saved copy would last as long as a micro-batch. */
static bt_value pad_operand(bt_graph *g, bt_value x, padding_rule *rule, bt_value *padded)
{
    bt_type zeros = *bt_type_of(g, x);
    const padding p = rule(&zeros.shape);
    if (!p.missing || padded[x])
        return p.missing ? padded[x] : x;
    zeros.shape.dims[p.dim].size = p.missing;
    const bt_value result = bt_concatenate(g, x, bt_full(g, zeros.dtype, zeros.shape, 0), p.dim);
    padded[x] = bt_shape_find(&zeros.shape, BT_ROLE_BATCH) >= 0 ? result : BT_NONE;
    return result;
}

static void append_padded(bt_graph *g, bt_node node, padding_rule *rule, bt_value *padded)
{
    const bt_node own = node;
    padding outputs[BT_MAX_OUTPUTS];
    for (int i = 0; i < BT_MAX_OPERANDS; i++)
        node.in[i] = pad_operand(g, own.in[i], rule, padded);
    for (int i = 0; i < BT_MAX_OUTPUTS; i++) {
        bt_type type = *bt_type_of(g, own.out[i]);
        if (!(outputs[i] = rule(&type.shape)).missing)
            continue;
        type.shape.dims[outputs[i].dim].size += outputs[i].missing;
        node.out[i] = bt_value_create(g, type);
        /* Attention's result is saved unpadded anyway, for the next layer's weight gradient. */
        padded[own.out[i]] =
            rule == mlp_padding && node.op != &bt_op_linear_weight_gradient ? node.out[i] : BT_NONE;
    }
    bt_graph_append(g, node);
    for (int i = 0; i < BT_MAX_OUTPUTS; i++) {
        const int dim = outputs[i].dim;
        if (!outputs[i].missing ||
            !bt_cut(g, node.out[i], dim, bt_shape_of(g, own.out[i]).dims[dim].size).first)
            continue;
        bt_node *cut = &g->nodes.items[g->nodes.count - 1];
        cut->out[0] = own.out[i];
        cut->out[1] = BT_NONE;
    }
}

void bt_pad_unaligned(bt_graph *g)
{
    const size_t values = g->types.count;
    bt_value *padded = calloc(values, sizeof *padded);
    if (!padded) {
        bt_graph_fail_allocation(g);
        return;
    }
    const struct bt_origin outside = g->origin;
    bt_node_list nodes = bt_graph_take_nodes(g);
    BT_EACH(node, nodes) {
        padding_rule *rule = rule_of(g, node, padded);
        g->origin = node->origin;
        if (rule)
            append_padded(g, *node, rule, padded);
        else
            bt_graph_keep(g, node);
    }
    g->origin = outside;
    bt_graph_recycle_nodes(g, nodes);
    free(padded);
    if (g->types.count > values)
        bt_prune(g);
}
