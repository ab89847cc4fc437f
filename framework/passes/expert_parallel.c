/* Expert parallelism. A rank keeps some of the experts, and applies them to the tokens of its whole
 * expert group that chose them. No token is dropped.
 *
 * All-to-alls dispatch each token to the ranks of its experts, and bring the results back. A small
 * group all-gathers every token instead, and reduce-scatters the results. That sends a little more,
 * but needs no packing and no wait on the host. */
#include "graph/signature.h"
#include "ops/collective.h"
#include "passes/expert_dispatch.h"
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

static void append_with_all_gather(bt_graph *g, const bt_mesh *mesh, bt_node node)
{
    const bt_collective gather = {&bt_op_all_gather, BT_AXIS_EXPERT, BT_NO_DIM, .gathered = 0};
    const bt_collective scatter = {&bt_op_reduce_scatter, BT_AXIS_EXPERT, 0, .gathered = BT_NO_DIM};
    const bt_node own = node;
    for (int i = 0; i < BT_MAX_OPERANDS; i++)
        if (bt_holds_tokens(g, own.in[i]))
            node.in[i] =
                bt_communicate(g, mesh, gather, own.in[i], of_all_ranks(g, mesh, own.in[i]).shape);
    for (int i = 0; i < BT_MAX_OUTPUTS; i++)
        if (bt_holds_tokens(g, own.out[i]))
            node.out[i] = bt_value_create(g, of_all_ranks(g, mesh, own.out[i]));
    bt_graph_append(g, node);
    for (int i = 0; i < BT_MAX_OUTPUTS; i++)
        if (node.out[i] != own.out[i])
            bt_graph_redirect(
                g, bt_communicate(g, mesh, scatter, node.out[i], bt_shape_of(g, own.out[i])),
                own.out[i]);
}

/* A model's own op on the experts' weights has no choices to go by. */
static bool takes_all_to_all(const bt_graph *g, const bt_mesh *mesh, const bt_node *node)
{
    return mesh->dispatch != BT_DISPATCH_ALL_GATHER &&
           (node->op == &bt_op_experts || node->op == &bt_op_experts_backward) &&
           bt_holds_tokens(g, node->in[0]);
}

/* The first operand that has the experts' dim, or -1. */
static int operand_of_experts(const bt_graph *g, const bt_node *node)
{
    for (int operand = 0; operand < BT_MAX_OPERANDS; operand++)
        if (expert_dim(g, node->in[operand]) >= 0)
            return operand;
    return -1;
}

void bt_shard_experts(bt_graph *g, const bt_mesh *mesh, bool recomputes)
{
    bt_expert_dispatch *dispatch = bt_expert_dispatch_create(g, mesh, recomputes);
    if (!dispatch)
        return;
    struct bt_origin outside = g->origin;
    bt_node_list nodes = bt_graph_take_nodes(g);
    keep_own_experts(g, mesh);
    BT_EACH(node, nodes) {
        const int operand = operand_of_experts(g, node);
        g->origin = node->origin;
        if (takes_all_to_all(g, mesh, node))
            bt_expert_dispatch_reserve(dispatch, node);
        if (operand >= 0)
            take_shard(g, mesh, node, operand);
    }
    BT_EACH(node, nodes) {
        const bool has_experts = operand_of_experts(g, node) >= 0;
        node->origin.outside_recomputation = has_experts && bt_holds_tokens(g, node->out[0]);
        g->origin = node->origin;
        if (!has_experts)
            bt_graph_append(g, *node);
        else if (takes_all_to_all(g, mesh, node))
            bt_expert_dispatch_append(dispatch, *node);
        else
            append_with_all_gather(g, mesh, *node);
    }
    g->origin = outside;
    bt_graph_recycle_nodes(g, nodes);
    bt_expert_dispatch_destroy(dispatch);
}
