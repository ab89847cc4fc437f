/* Expert parallelism. A rank keeps some of the experts, and applies them to the tokens of its whole
 * expert group: an all-gather before and a reduce-scatter after, in the place of two all-to-alls.
 * So no size depends on the routing, no token is dropped, and a step needs nothing from the
 * host. */
#include <stdlib.h>

#include "graph/signature.h"
#include "ops/collective.h"
#include "passes/parallel.h"

static int expert_dim(const bt_graph *g, bt_value value)
{
    return bt_shape_find(&bt_type_of(g, value)->shape, BT_ROLE_EXPERT);
}

static void keep_own_experts(bt_graph *g, const bt_mesh *mesh)
{
    BT_EACH(type, g->types) {
        int dim = bt_shape_find(&type->shape, BT_ROLE_EXPERT);
        if (dim >= 0 && type->shape.dims[dim].size % mesh->expert != 0)
            bt_graph_fail(g, "%d ranks cannot shard the experts of %s: change parallel.expert",
                          mesh->expert, bt_type_text(type).text);
        if (dim >= 0)
            type->shape.dims[dim].size /= mesh->expert;
    }
    BT_EACH(io, g->ios) {
        int dim = expert_dim(g, io->in);
        if (dim < 0)
            continue;
        io->extent.sizes[dim] /= mesh->expert;
        io->extent.starts[dim] = io->extent.sizes[dim] * bt_mesh_index(mesh, BT_AXIS_EXPERT);
    }
}

static bool holds_tokens(const bt_graph *g, bt_value value)
{
    return bt_shape_find(&bt_type_of(g, value)->shape, BT_ROLE_BATCH) == 0;
}

static bt_type of_all_ranks(const bt_graph *g, const bt_mesh *mesh, bt_value value)
{
    bt_type type = *bt_type_of(g, value);
    type.shape.dims[0].size *= mesh->expert;
    return type;
}

static void take_shard(bt_graph *g, const bt_mesh *mesh, bt_node *node, int operand)
{
    bt_inference signature;
    int dim = expert_dim(g, node->in[operand]);
    int64_t own = bt_shape_of(g, node->in[operand]).dims[dim].size;
    bt_signature_infer(g, node, &signature, &g->error);
    bt_split split = {signature.operand_labels[operand][dim].letter, .whole = own * mesh->expert,
                      .first = own * bt_mesh_index(mesh, BT_AXIS_EXPERT), .axis = BT_AXIS_EXPERT,
                      .parts = mesh->expert};
    if (node->op->take_shard && !node->op->take_shard(node, &split))
        bt_graph_fail(g, "%s needs every expert: set parallel.expert to 1", node->op->name);
}

static void append_with_exchange(bt_graph *g, const bt_mesh *mesh, bt_node node)
{
    const bt_collective gather = {&bt_op_all_gather, BT_AXIS_EXPERT, BT_NO_DIM, 0};
    const bt_collective scatter = {&bt_op_reduce_scatter, BT_AXIS_EXPERT, 0, BT_NO_DIM};
    const bt_node own = node;
    for (int i = 0; i < BT_MAX_OPERANDS; i++)
        if (holds_tokens(g, own.in[i]))
            node.in[i] =
                bt_communicate(g, mesh, gather, own.in[i], of_all_ranks(g, mesh, own.in[i]).shape);
    for (int i = 0; i < BT_MAX_OUTPUTS; i++)
        if (holds_tokens(g, own.out[i]))
            node.out[i] = bt_value_create(g, of_all_ranks(g, mesh, own.out[i]));
    bt_graph_append(g, node);
    for (int i = 0; i < BT_MAX_OUTPUTS; i++)
        if (node.out[i] != own.out[i] &&
            bt_communicate(g, mesh, scatter, node.out[i], bt_shape_of(g, own.out[i])))
            g->nodes.items[g->nodes.count - 1].out[0] = own.out[i];
}

void bt_shard_experts(bt_graph *g, const bt_mesh *mesh)
{
    struct bt_origin outside = g->origin;
    bt_node_list nodes = bt_graph_take_nodes(g);
    keep_own_experts(g, mesh);
    BT_EACH(node, nodes) {
        int operand = 0;
        while (operand < BT_MAX_OPERANDS && expert_dim(g, node->in[operand]) < 0)
            operand++;
        g->origin = node->origin;
        if (operand == BT_MAX_OPERANDS) {
            bt_graph_append(g, *node);
            continue;
        }
        take_shard(g, mesh, node, operand);
        append_with_exchange(g, mesh, *node);
    }
    g->origin = outside;
    free(nodes.items);
}
