#include "passes/expert_dispatch.h"

#include <math.h>
#include <stdlib.h>

#include "blutrain/math.h"
#include "ops/experts.h"
#include "ops/row_pool.h"
#include "passes/expert_gating.h"

enum { HOPS_MAX = 2 };

/* Indexed by bt_dispatch_rows. The counts of the rows that are sent are on the host. */
typedef bt_dispatch_plan hop_plans[BT_ROWS_OF_ARRIVED_CHOICES + 1];

/* How the backward pass gets the tokens' rows that arrived in the forward pass. */
typedef enum { SAVE_BUFFER, SAVE_IN_POOL, DISPATCH_AGAIN } row_saving;

/* Where the gates go, fastest first. Each later one sends fewer bytes for the routing, which counts
 * only once a rank has one or two of hundreds of experts. */
typedef enum { GATING_UNDECIDED, GATES_WITH_TOKENS, GATES_TO_OWN_EXPERTS, GATES_AT_SOURCE } gating;

/* What is known of a value of this rank's tokens. */
typedef struct {
    bt_value arrived, routed_by; /* its rows at the experts, and the choices that took them there */
    hop_plans plans[HOPS_MAX];   /* of choices */
    gating gating;               /* of choices */
    row_saving saving;
    bt_value saved_for; /* the choices to which that applies */
    bt_pooled_rows pooled;
    bt_value forward; /* of a node's later values: the first output of its `experts` node */
    bt_value ungated; /* of that output: its rows before their gates, under GATES_AT_SOURCE */
} dispatched;

typedef struct bt_expert_dispatch {
    bt_graph *g;
    const bt_mesh *mesh;
    bool recomputes;
    dispatched *values;
    bt_row_pool pool;

    /* Of the current node. */
    bt_dispatch_hop hops[HOPS_MAX];
    int hop_count;
    bt_value choices;
    gating gating;
} dispatching;

dispatching *bt_expert_dispatch_create(bt_graph *g, const bt_mesh *mesh, bool recomputes)
{
    dispatching *d = malloc(sizeof *d);
    dispatched *values = calloc(g->types.count, sizeof *values);
    if (d && values) {
        *d = (dispatching){g, mesh, recomputes, values, .pool = {0}};
        return d;
    }
    free(d);
    free(values);
    bt_graph_fail_allocation(g);
    return NULL;
}

void bt_expert_dispatch_destroy(dispatching *d)
{
    free(d->values);
    free(d);
}

static void set_gating(dispatching *d, const bt_node *node, gating how)
{
    const bt_mesh *mesh = d->mesh;
    const int in_node = bt_mesh_size(mesh, BT_AXIS_EXPERT_NODE);
    const bt_dispatch_group group = {
        BT_HOP_DIRECT,
        mesh->expert,
        in_node,
        bt_mesh_index(mesh, BT_AXIS_EXPERT),
        (int32_t)bt_shape_of(d->g, node->in[BT_EXPERTS_WEIGHTS]).dims[0].size,
        how == GATES_AT_SOURCE ? BT_ROWS_OF_CHOICES : BT_ROWS_OF_TOKENS};
    d->gating = how;
    d->hop_count = how != GATES_AT_SOURCE && in_node > 1 && in_node < mesh->expert ? 2 : 1;
    for (int i = 0; i < d->hop_count; i++) {
        d->hops[i] = (bt_dispatch_hop){group, bt_node_extent(node, 'A'), bt_node_extent(node, 'k')};
        d->hops[i].group.hop = d->hop_count == 1 ? BT_HOP_DIRECT
                               : i               ? BT_HOP_IN_NODE
                                                 : BT_HOP_TO_NODES;
    }
}

static bt_dispatch_hop hop_of_rows(const dispatching *d, int hop, bt_dispatch_rows rows)
{
    bt_dispatch_hop own = d->hops[hop];
    own.group.rows = rows;
    return own;
}

static double row_bytes(const bt_node *node)
{
    return (double)bt_node_extent(node, 'd') * (double)bt_dtype_bytes(node->shared_dtype);
}

/* The choices, gates, gates' gradients and counts that a rank sends in a hop. */
static double routing_bytes(const dispatching *d, int hop)
{
    const bt_dispatch_hop own = d->hops[hop];
    const double rows = bt_hop_expected_rows(own, 1).remote, top_k = (double)own.top_k;
    const double counts = (double)bt_hop_ranks(&own.group) * sizeof(int32_t);
    if (d->gating == GATES_AT_SOURCE)
        return counts + (own.group.rank_experts > 1 ? rows * sizeof(uint16_t) : 0);
    if (d->gating == GATES_WITH_TOKENS)
        return counts + rows * top_k * (sizeof(int32_t) + 2 * sizeof(float));
    const double gates = bt_hop_expected_rows(hop_of_rows(d, hop, BT_ROWS_OF_CHOICES), 1).remote;
    return 2 * counts + rows * top_k * sizeof(uint16_t) + gates * 2 * sizeof(float);
}

/* A rank's traffic with so many exchanges of the rows, as a share of its bound: a row for each
 * choice, there and back in both passes. The rows that stay at home or serve several choices have
 * to pay for the routing, and for the row pool's counts of evicted layers. */
static double share_of_bound(const dispatching *d, const bt_node *node, int exchanges)
{
    double bytes = (double)d->mesh->expert * sizeof(int32_t);
    for (int i = 0; i < d->hop_count; i++)
        bytes += bt_hop_expected_rows(d->hops[i], 1).remote * exchanges * row_bytes(node) +
                 routing_bytes(d, i);
    return bytes / (4 * bt_node_volume(node, "Ak") * row_bytes(node));
}

/* The fastest gating that is within the bound, or else the one that sends least. */
static gating best_gating(dispatching *d, const bt_node *node)
{
    gating best = GATES_WITH_TOKENS;
    double least = INFINITY;
    for (gating how = GATES_WITH_TOKENS; how <= GATES_AT_SOURCE && least >= 1; how++) {
        set_gating(d, node, how);
        const double share = share_of_bound(d, node, 4);
        if (share < least)
            best = how, least = share;
    }
    return best;
}

/* Nodes that share their choices share their plans, and so their gating. */
static void choose_routing(dispatching *d, const bt_node *node)
{
    d->choices = node->in[BT_EXPERTS_CHOICES];
    dispatched *choices = &d->values[d->choices];
    if (choices->gating == GATING_UNDECIDED)
        choices->gating = best_gating(d, node);
    set_gating(d, node, choices->gating);
}

static bt_dispatch_hop last_hop(const dispatching *d)
{
    return d->hops[d->hop_count - 1];
}

static double pool_rows(const dispatching *d)
{
    return fmin(ceil(BT_ROW_POOL_LOAD * bt_hop_expected_rows(last_hop(d), 1).all),
                (double)bt_hop_arrivals(last_hop(d)));
}

/* The pool costs two copies, so it has to save a third of the buffer. */
static row_saving choose_saving(const dispatching *d, const bt_node *node)
{
    if (d->recomputes)
        return share_of_bound(d, node, 5) < 1 ? DISPATCH_AGAIN : SAVE_IN_POOL;
    return 3 * pool_rows(d) <= 2 * (double)bt_hop_arrivals(last_hop(d)) ? SAVE_IN_POOL
                                                                        : SAVE_BUFFER;
}

static void reserve_rows(dispatching *d, const bt_node *backward)
{
    dispatched *x = &d->values[backward->in[BT_EXPERTS_X]];
    if (x->saved_for)
        return;
    choose_routing(d, backward);
    x->saved_for = d->choices;
    x->saving = choose_saving(d, backward);
    if (x->saving == SAVE_IN_POOL) {
        d->pool.layers++;
        d->pool.bytes += (int64_t)(pool_rows(d) * row_bytes(backward));
    }
}

void bt_expert_dispatch_reserve(dispatching *d, const bt_node *node)
{
    if (node->op == &bt_op_experts) {
        d->values[node->out[BT_EXPERTS_OUT_SAVED]].forward = node->out[0];
        return;
    }
    d->values[node->out[0]].forward = d->values[node->in[BT_EXPERTS_SAVED]].forward;
    reserve_rows(d, node);
}

static bt_dispatch_rows gate_rows(const dispatching *d)
{
    return d->gating == GATES_WITH_TOKENS ? BT_ROWS_OF_TOKENS : BT_ROWS_OF_CHOICES;
}

/* Of the experts' operand or output `slot`. The gates and their gradient have the same one. */
static bt_dispatch_rows rows_of(const dispatching *d, int slot)
{
    return slot == BT_EXPERTS_GATES ? gate_rows(d) : BT_ROWS_OF_TOKENS;
}

/* Where the gates have a plan of their own, the choices' bytes matter too, and travel as fp16. */
static void cast_choices(const dispatching *d, bt_value *moving, bt_dtype dtype)
{
    _Static_assert(BT_MAX_EXPERTS <= 2048, "fp16 holds every expert's index");
    if (moving[BT_EXPERTS_CHOICES] && gate_rows(d) == BT_ROWS_OF_CHOICES)
        moving[BT_EXPERTS_CHOICES] = bt_cast(d->g, moving[BT_EXPERTS_CHOICES], dtype);
}

/* Takes the operands that are in `moving` through one hop. All are packed before any leaves, so
 * that the exchanges follow one another. `only_if` is as in bt_scatter_rows. */
static void dispatch(const dispatching *d, int hop, bt_value *moving, bt_value only_if)
{
    bt_graph *g = d->g;
    bt_dispatch_plan *plans = d->values[d->choices].plans[hop];
    const bool is_new = !plans->places;
    for (bt_dispatch_rows rows = 0; is_new && rows <= gate_rows(d); rows++)
        plans[rows] =
            bt_plan_dispatch(g, hop_of_rows(d, hop, rows).group, moving[BT_EXPERTS_CHOICES]);
    cast_choices(d, moving, BT_F16);
    for (int i = 0; i < BT_MAX_OPERANDS; i++) {
        const bt_dispatch_rows rows = rows_of(d, i);
        const int64_t room = bt_hop_departures(hop_of_rows(d, hop, rows));
        if (moving[i])
            moving[i] = rows == BT_ROWS_OF_TOKENS
                            ? bt_scatter_rows(g, moving[i], plans[rows].places, room, only_if)
                            : bt_scatter_choices(g, moving[i], plans[rows].places, room);
    }
    for (bt_dispatch_rows rows = 0; is_new && rows <= gate_rows(d); rows++)
        plans[rows].counts = bt_exchange_counts(g, hop_of_rows(d, hop, rows), plans[rows].counts);
    for (int i = 0; i < BT_MAX_OPERANDS; i++)
        if (moving[i])
            moving[i] = bt_exchange_rows(g, hop_of_rows(d, hop, rows_of(d, i)), moving[i],
                                         plans[rows_of(d, i)].counts, false, only_if);
    cast_choices(d, moving, BT_I32);
    if (gate_rows(d) == BT_ROWS_OF_TOKENS)
        return;
    const bt_dispatch_rows arrived = BT_ROWS_OF_ARRIVED_CHOICES;
    if (is_new)
        plans[arrived] =
            bt_plan_dispatch(g, hop_of_rows(d, hop, arrived).group, moving[BT_EXPERTS_CHOICES]);
    if (moving[BT_EXPERTS_GATES])
        moving[BT_EXPERTS_GATES] =
            bt_gather_choices(g, moving[BT_EXPERTS_GATES], plans[arrived].places);
}

/* After the last hop back, the results become the values in `own`. */
static void combine(const dispatching *d, int hop, bt_value *moving, const bt_value *own)
{
    bt_graph *g = d->g;
    const bt_dispatch_plan *plans = d->values[d->choices].plans[hop];
    if (moving[BT_EXPERTS_GATES] && gate_rows(d) == BT_ROWS_OF_CHOICES)
        moving[BT_EXPERTS_GATES] = bt_scatter_choices(
            g, moving[BT_EXPERTS_GATES], plans[BT_ROWS_OF_ARRIVED_CHOICES].places,
            bt_hop_arrivals(hop_of_rows(d, hop, gate_rows(d))));
    for (int i = 0; i < BT_MAX_OUTPUTS; i++)
        if (moving[i])
            moving[i] = bt_exchange_rows(g, hop_of_rows(d, hop, rows_of(d, i)), moving[i],
                                         plans[rows_of(d, i)].counts, true, BT_NONE);
    for (int i = 0; i < BT_MAX_OUTPUTS; i++) {
        const bt_dispatch_rows rows = rows_of(d, i);
        if (moving[i])
            moving[i] = (rows == BT_ROWS_OF_TOKENS ? bt_combine_rows : bt_gather_choices)(
                g, moving[i], plans[rows].places);
        if (hop == 0)
            bt_graph_redirect(g, moving[i], own[i]);
    }
}

static bt_ungated_hop ungated_hop(const dispatching *d)
{
    return (bt_ungated_hop){d->hops[0], d->values[d->choices].plans[0]};
}

static void dispatch_all_hops(const dispatching *d, bt_value *moving, bt_value only_if)
{
    if (d->gating == GATES_AT_SOURCE)
        bt_dispatch_ungated(d->g, ungated_hop(d), moving, only_if);
    else
        for (int hop = 0; hop < d->hop_count; hop++)
            dispatch(d, hop, moving, only_if);
}

/* The tokens travel ahead of their gradient, so that the two can share the buffers on the way. */
static bt_value dispatch_again(const dispatching *d, bt_value x, bt_value only_if)
{
    bt_value moving[BT_MAX_OPERANDS] = {[BT_EXPERTS_X] = x};
    dispatch_all_hops(d, moving, only_if);
    return moving[BT_EXPERTS_X];
}

static bt_value unpool(dispatching *d, bt_value x)
{
    const bt_pooled_rows pooled = d->values[x].pooled;
    const bt_value evicted = bt_rows_were_evicted(d->g, &d->pool, d->hops[0], pooled);
    const bt_value arrived = dispatch_again(d, x, evicted);
    return bt_unpool_rows(d->g, &d->pool, last_hop(d), pooled, evicted, arrived);
}

/* Points the node at its operands' rows, and dispatches those that are not here already. */
static void bring_operands(dispatching *d, bt_node *node)
{
    dispatched *x = &d->values[node->in[BT_EXPERTS_X]];
    if (x->saved_for == d->choices && node->op == &bt_op_experts_backward) {
        if (x->saving != SAVE_BUFFER) {
            x->arrived = x->saving == SAVE_IN_POOL
                             ? unpool(d, node->in[BT_EXPERTS_X])
                             : dispatch_again(d, node->in[BT_EXPERTS_X], BT_NONE);
            x->routed_by = d->choices;
        }
        x->saved_for = BT_NONE;
    }
    bt_value moving[BT_MAX_OPERANDS] = {0};
    for (int i = 0; i < BT_MAX_OPERANDS; i++)
        if (bt_holds_tokens(d->g, node->in[i]) && d->values[node->in[i]].routed_by != d->choices)
            moving[i] = node->in[i];
    dispatch_all_hops(d, moving, BT_NONE);
    for (int i = 0; i < BT_MAX_OPERANDS; i++) {
        dispatched *value = &d->values[node->in[i]];
        if (moving[i])
            value->arrived = moving[i], value->routed_by = d->choices;
        node->in[i] = value->routed_by == d->choices ? value->arrived : node->in[i];
    }
    if (x->saved_for == d->choices && x->saving == SAVE_IN_POOL && !x->pooled.entry)
        x->pooled = bt_pool_rows(d->g, &d->pool, last_hop(d), x->arrived,
                                 d->values[d->choices].plans[d->hop_count - 1]->counts);
}

static void append_ungated(dispatching *d, const bt_node *own)
{
    dispatched *result = &d->values[own->out[0]];
    bt_node node = *own;
    node.in[BT_EXPERTS_GATES] = node.in[BT_EXPERTS_DY] = BT_NONE;
    bring_operands(d, &node);
    if (own->op == &bt_op_experts)
        result->ungated = bt_append_ungated_experts(d->g, ungated_hop(d), own, node);
    else
        bt_append_ungated_experts_backward(d->g, ungated_hop(d), own, node,
                                           d->values[result->forward].ungated);
}

void bt_expert_dispatch_append(dispatching *d, bt_node node)
{
    bt_graph *g = d->g;
    const bt_node own = node;
    bt_value results[BT_MAX_OUTPUTS] = {0};
    choose_routing(d, &own);
    if (d->gating == GATES_AT_SOURCE) {
        append_ungated(d, &own);
        return;
    }
    bring_operands(d, &node);
    for (int i = 0; i < BT_MAX_OUTPUTS; i++) {
        const bt_type type = *bt_type_of(g, own.out[i]);
        if (bt_holds_tokens(g, own.out[i]))
            node.out[i] = results[i] = bt_value_create(
                g,
                (bt_type){type.dtype, BT_DIMS(bt_shape_of(g, node.in[BT_EXPERTS_CHOICES]).dims[0],
                                              type.shape.dims[type.shape.rank - 1])});
    }
    bt_graph_append(g, node);
    for (int hop = d->hop_count; hop-- > 0;)
        combine(d, hop, results, own.out);
}
