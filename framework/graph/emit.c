/* Adding nodes, each checked against its op's signature. */
#include "graph/signature.h"

static bool infer(bt_graph *g, bt_node *node, bt_inference *inference)
{
    bt_error mismatch;
    if (!bt_graph_failed(g) && bt_signature_infer(g, node, inference, &mismatch) != BT_OK)
        bt_graph_fail(g, "%s", mismatch.message);
    return !bt_graph_failed(g);
}

void bt_node_refresh(bt_graph *g, bt_node *node)
{
    infer(g, node, &(bt_inference){0});
}

bt_node bt_emit(bt_graph *g, bt_node node)
{
    bt_inference inference;
    if (!infer(g, &node, &inference))
        return (bt_node){0};
    node.origin = g->origin;
    for (int i = 0; i < BT_MAX_OUTPUTS; i++)
        node.out[i] = i < inference.outputs ? bt_value_create(g, inference.types[i]) : BT_NONE;
    bt_graph_keep(g, &node);
    return bt_graph_failed(g) ? (bt_node){0} : node;
}

bt_value bt_emit_as(bt_graph *g, bt_node node, bt_type type)
{
    node.origin = g->origin;
    node.out[0] = bt_value_create(g, type);
    bt_graph_append(g, node);
    return bt_graph_failed(g) ? BT_NONE : node.out[0];
}

void bt_graph_append(bt_graph *g, bt_node node)
{
    bt_inference inference;
    if (infer(g, &node, &inference))
        bt_graph_keep(g, &node);
}

void bt_graph_redirect(bt_graph *g, bt_value made, bt_value output)
{
    if (made)
        g->nodes.items[g->nodes.count - 1].out[0] = output;
}
