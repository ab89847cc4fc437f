/* Expert parallelism. A rank keeps some of the experts, and applies them to the tokens of its whole
 * expert group that chose them. No token is dropped.
 *
 * All-to-alls dispatch each token to the ranks of its experts, and bring the results back. A small
 * group all-gathers every token instead, and reduce-scatters the results. That sends a little more,
 * but needs no packing and no wait on the host. */
#include <stdlib.h>

#include "graph/signature.h"
#include "ops/collective.h"
#include "ops/dispatch.h"
#include "ops/experts.h"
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

static void append_with_all_gather(bt_graph *g, const bt_mesh *mesh, bt_node node)
{
    const bt_collective gather = {&bt_op_all_gather, BT_AXIS_EXPERT, BT_NO_DIM, .gathered = 0};
    const bt_collective scatter = {&bt_op_reduce_scatter, BT_AXIS_EXPERT, 0, .gathered = BT_NO_DIM};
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

enum { HOPS_MAX = 2 };

/* Indexed by bt_dispatch_rows. The counts of the rows that are sent are on the host. */
typedef bt_dispatch_plan hop_plans[BT_ROWS_OF_ARRIVED_CHOICES + 1];

/* What is known of a value of this rank's tokens. */
typedef struct {
    bt_value arrived, routed_by; /* its rows at the experts, and the choices that took them there */
    hop_plans plans[HOPS_MAX];   /* of choices */
} dispatched;

typedef struct {
    bt_graph *g;
    dispatched *values;
    bt_dispatch_hop hops[HOPS_MAX];
    int hop_count;
    bt_value choices;
    bt_dispatch_rows gate_rows;
} dispatching;

static void choose_hops(dispatching *d, const bt_mesh *mesh, const bt_node *node)
{
    const int in_node = bt_mesh_size(mesh, BT_AXIS_EXPERT_NODE);
    const bt_dispatch_group group = {BT_HOP_DIRECT,
                                     mesh->expert,
                                     in_node,
                                     bt_mesh_index(mesh, BT_AXIS_EXPERT),
                                     (int32_t)bt_node_extent(node, 'e'),
                                     BT_ROWS_OF_TOKENS};
    d->hop_count = in_node > 1 && in_node < mesh->expert ? 2 : 1;
    for (int i = 0; i < d->hop_count; i++) {
        d->hops[i] = (bt_dispatch_hop){group, bt_node_extent(node, 'A'), bt_node_extent(node, 'k')};
        d->hops[i].group.hop = d->hop_count == 1 ? BT_HOP_DIRECT
                               : i               ? BT_HOP_IN_NODE
                                                 : BT_HOP_TO_NODES;
    }
}

/* A token's rows stay fewer than its choices by too little to pay for k gates on each, once a rank
 * has one of hundreds of experts. Only then are the gates worth a plan of their own. */
static bt_dispatch_rows choose_gate_rows(const dispatching *d, const bt_node *node)
{
    const double top_k = (double)bt_node_extent(node, 'k');
    const double activations =
        4 * (double)bt_node_extent(node, 'd') * (double)bt_dtype_bytes(node->shared_dtype);
    const double routing = top_k * (sizeof(int32_t) + 2 * sizeof(float));
    double bytes = 0;
    for (int i = 0; i < d->hop_count; i++)
        bytes += bt_hop_expected_rows(d->hops[i], 1).remote * (activations + routing) +
                 (double)bt_hop_ranks(&d->hops[i].group) * sizeof(int32_t);
    return bytes < (double)bt_node_extent(node, 'A') * top_k * activations ? BT_ROWS_OF_TOKENS
                                                                           : BT_ROWS_OF_CHOICES;
}

static bt_dispatch_hop hop_of_rows(const dispatching *d, int hop, bt_dispatch_rows rows)
{
    bt_dispatch_hop own = d->hops[hop];
    own.group.rows = rows;
    return own;
}

/* Of the experts' operand or output `slot`. The gates and their gradient have the same one. */
static bt_dispatch_rows rows_of(const dispatching *d, int slot)
{
    return slot == BT_EXPERTS_GATES ? d->gate_rows : BT_ROWS_OF_TOKENS;
}

static bt_value as_column(bt_graph *g, bt_value x)
{
    const int64_t count = bt_shape_elements(&bt_type_of(g, x)->shape);
    return bt_reshape(g, x, BT_DIMS({count, BT_ROLE_BATCH}, {1, BT_ROLE_NONE}));
}

static bt_value scatter_choices(bt_graph *g, bt_value x, bt_value places, int64_t rows)
{
    x = as_column(g, x);
    return bt_scatter_rows(g, x, as_column(g, places), rows);
}

static bt_value gather_choices(bt_graph *g, bt_value rows, bt_value places)
{
    return bt_reshape(g, bt_combine_rows(g, rows, as_column(g, places)), bt_shape_of(g, places));
}

/* Takes the operands that are in `moving` through one hop. All are packed before any leaves, so
 * that the exchanges follow one another. */
static void dispatch(const dispatching *d, int hop, bt_value *moving)
{
    bt_graph *g = d->g;
    bt_dispatch_plan *plans = d->values[d->choices].plans[hop];
    const bool is_new = !plans->places;
    for (bt_dispatch_rows rows = 0; is_new && rows <= d->gate_rows; rows++)
        plans[rows] =
            bt_plan_dispatch(g, hop_of_rows(d, hop, rows).group, moving[BT_EXPERTS_CHOICES]);
    for (int i = 0; i < BT_MAX_OPERANDS; i++) {
        const bt_dispatch_rows rows = rows_of(d, i);
        if (moving[i])
            moving[i] = (rows == BT_ROWS_OF_TOKENS ? bt_scatter_rows : scatter_choices)(
                g, moving[i], plans[rows].places, bt_hop_departures(hop_of_rows(d, hop, rows)));
    }
    for (bt_dispatch_rows rows = 0; is_new && rows <= d->gate_rows; rows++)
        plans[rows].counts = bt_exchange_counts(g, hop_of_rows(d, hop, rows), plans[rows].counts);
    for (int i = 0; i < BT_MAX_OPERANDS; i++)
        if (moving[i])
            moving[i] = bt_exchange_rows(g, hop_of_rows(d, hop, rows_of(d, i)), moving[i],
                                         plans[rows_of(d, i)].counts, false);
    if (d->gate_rows == BT_ROWS_OF_TOKENS)
        return;
    const bt_dispatch_rows arrived = BT_ROWS_OF_ARRIVED_CHOICES;
    if (is_new)
        plans[arrived] =
            bt_plan_dispatch(g, hop_of_rows(d, hop, arrived).group, moving[BT_EXPERTS_CHOICES]);
    if (moving[BT_EXPERTS_GATES])
        moving[BT_EXPERTS_GATES] =
            gather_choices(g, moving[BT_EXPERTS_GATES], plans[arrived].places);
}

/* After the last hop back, the results become the values in `own`. */
static void combine(const dispatching *d, int hop, bt_value *moving, const bt_value *own)
{
    bt_graph *g = d->g;
    const bt_dispatch_plan *plans = d->values[d->choices].plans[hop];
    if (moving[BT_EXPERTS_GATES] && d->gate_rows == BT_ROWS_OF_CHOICES)
        moving[BT_EXPERTS_GATES] =
            scatter_choices(g, moving[BT_EXPERTS_GATES], plans[BT_ROWS_OF_ARRIVED_CHOICES].places,
                            bt_hop_arrivals(hop_of_rows(d, hop, d->gate_rows)));
    for (int i = 0; i < BT_MAX_OUTPUTS; i++)
        if (moving[i])
            moving[i] = bt_exchange_rows(g, hop_of_rows(d, hop, rows_of(d, i)), moving[i],
                                         plans[rows_of(d, i)].counts, true);
    for (int i = 0; i < BT_MAX_OUTPUTS; i++) {
        const bt_dispatch_rows rows = rows_of(d, i);
        if (moving[i])
            moving[i] = (rows == BT_ROWS_OF_TOKENS ? bt_combine_rows : gather_choices)(
                g, moving[i], plans[rows].places);
        if (moving[i] && hop == 0)
            g->nodes.items[g->nodes.count - 1].out[0] = own[i];
    }
}

/* The backward pass reads the rows that the forward pass dispatched. */
static void append_with_all_to_all(dispatching *d, const bt_mesh *mesh, bt_node node)
{
    bt_graph *g = d->g;
    const bt_node own = node;
    d->choices = own.in[BT_EXPERTS_CHOICES];
    choose_hops(d, mesh, &own);
    d->gate_rows = choose_gate_rows(d, &own);
    bt_value moving[BT_MAX_OPERANDS] = {0}, results[BT_MAX_OUTPUTS] = {0};
    for (int i = 0; i < BT_MAX_OPERANDS; i++)
        if (holds_tokens(g, own.in[i]) && d->values[own.in[i]].routed_by != d->choices)
            moving[i] = own.in[i];
    for (int hop = 0; hop < d->hop_count; hop++)
        dispatch(d, hop, moving);
    for (int i = 0; i < BT_MAX_OPERANDS; i++) {
        dispatched *value = &d->values[own.in[i]];
        if (moving[i])
            value->arrived = moving[i], value->routed_by = d->choices;
        node.in[i] = value->routed_by == d->choices ? value->arrived : own.in[i];
    }
    for (int i = 0; i < BT_MAX_OUTPUTS; i++) {
        const bt_type type = *bt_type_of(g, own.out[i]);
        if (holds_tokens(g, own.out[i]))
            node.out[i] = results[i] = bt_value_create(
                g,
                (bt_type){type.dtype, BT_DIMS(bt_shape_of(g, node.in[BT_EXPERTS_CHOICES]).dims[0],
                                              type.shape.dims[type.shape.rank - 1])});
    }
    bt_graph_append(g, node);
    for (int hop = d->hop_count; hop-- > 0;)
        combine(d, hop, results, own.out);
}

/* A model's own op on the experts' weights has no choices to go by. */
static bool is_routed(const bt_graph *g, const bt_node *node)
{
    return (node->op == &bt_op_experts || node->op == &bt_op_experts_backward) &&
           holds_tokens(g, node->in[0]);
}

void bt_shard_experts(bt_graph *g, const bt_mesh *mesh)
{
    dispatching d = {g, .values = calloc(g->types.count, sizeof *d.values)};
    if (!d.values) {
        bt_graph_fail_allocation(g);
        return;
    }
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
        if (mesh->dispatch != BT_DISPATCH_ALL_GATHER && is_routed(g, node))
            append_with_all_to_all(&d, mesh, *node);
        else
            append_with_all_gather(g, mesh, *node);
    }
    g->origin = outside;
    bt_graph_recycle_nodes(g, nodes);
    free(d.values);
}
