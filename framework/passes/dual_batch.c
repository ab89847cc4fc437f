/* Runs a micro-batch as two halves that take turns. Each gives way to the other when it has started
 * an exchange with the other ranks' experts, so the exchange overlaps that one's compute. */
#include <stdlib.h>

#include "ops/collective.h"
#include "ops/dispatch.h"
#include "ops/parts.h"
#include "passes/accumulators.h"
#include "passes/expert_dispatch.h"
#include "passes/parallel.h"

enum { HALVES = 2 };

typedef struct {
    bt_graph *g;
    bt_node_list nodes;
    int *accumulators;
    bt_value (*names)[BT_PARTS_MAX]; /* by value: what it is in each half */
} doubling;

static bt_value new_like(bt_graph *g, bt_value value, int64_t batches)
{
    bt_type type = *bt_type_of(g, value);
    type.shape.dims[0].size *= batches;
    return bt_value_create(g, type);
}

/* The incoming gradient is split in the backward pass, and the other inputs in the forward pass. */
static void split_inputs(const doubling *d, bool backward)
{
    BT_EACH(io, d->g->ios) {
        const bool is_gradient = strcmp(io->name.text, bt_boundary_name(BT_GRADIENT_IN)) == 0;
        const bt_value half = io->in;
        if (!half || is_gradient != backward || bt_graph_io_is_parameter(io) ||
            !bt_holds_tokens(d->g, half))
            continue;
        io->in = new_like(d->g, half, HALVES);
        for (int i = 0; i < HALVES; i++)
            bt_append_part(d->g, io->in, i, d->names[half][i] = new_like(d->g, half, 1));
    }
}

static void join_output(const doubling *d, bt_boundary boundary)
{
    bt_graph_io *io = bt_graph_io_find(d->g, bt_boundary_name(boundary), BT_IO_BOUNDARY);
    if (!io)
        return;
    const bt_value half = io->out;
    bt_append_join(d->g, d->names[half], io->out = new_like(d->g, half, HALVES));
}

static void append(const doubling *d, bt_node node, int half)
{
    const int accumulator = d->accumulators[node.out[0]];
    for (int i = 0; i < BT_INPUT_SLOTS; i++)
        node.in[i] = d->names[node.in[i]][half] ? d->names[node.in[i]][half] : node.in[i];
    for (int i = 0; i < BT_MAX_OUTPUTS; i++)
        if (node.out[i]) {
            bt_value *name = &d->names[node.out[i]][half];
            node.out[i] = *name = new_like(d->g, node.out[i], 1);
        }
    if (accumulator != BT_NO_IO) {
        node.in[0] = d->g->ios.items[accumulator].out;
        d->g->ios.items[accumulator].out = node.out[0];
    }
    bt_graph_keep(d->g, &node);
}

static bool is_exchange(const bt_node *node)
{
    bt_axis axis;
    return bt_node_is_collective(node, &axis) && bt_axis_parent(axis) == BT_AXIS_EXPERT &&
           !bt_node_is_conditional(node);
}

static void take_turns(const doubling *d, const bt_node *first, const bt_node *end)
{
    while (first < end) {
        const bt_node *stop = first + 1;
        while (stop < end && (!is_exchange(stop - 1) || is_exchange(stop)))
            stop++;
        for (int half = 0; half < HALVES; half++)
            for (const bt_node *node = first; node < stop; node++)
                append(d, *node, half);
        first = stop;
    }
}

static void sweep(const doubling *d)
{
    bt_graph *g = d->g;
    const bt_node *first = d->nodes.items, *end = first + d->nodes.count, *turn = first;
    while (turn < end && turn->origin.phase == BT_PHASE_FORWARD)
        turn++;
    BT_EACH(io, g->ios)
        if (bt_graph_io_is_accumulator(io))
            io->out = io->in;
    g->origin = first->origin;
    split_inputs(d, false);
    take_turns(d, first, turn);
    join_output(d, BT_ACTIVATION_OUT);
    if (turn == end)
        return;
    g->origin = turn->origin;
    g->origin.phase = BT_PHASE_BACKWARD; /* though that pass may begin by recomputing */
    split_inputs(d, true);
    take_turns(d, turn, end);
    join_output(d, BT_GRADIENT_OUT);
}

void bt_double_batch(bt_graph *g)
{
    doubling d = {g, .accumulators = bt_accumulators_find(g),
                  calloc(g->types.count, sizeof *d.names)};
    if (d.accumulators && d.names) {
        const struct bt_origin outside = g->origin;
        d.nodes = bt_graph_take_nodes(g);
        sweep(&d);
        g->origin = outside;
        bt_graph_io_reindex(g);
    } else {
        bt_graph_fail_allocation(g);
    }
    bt_graph_recycle_nodes(g, d.nodes);
    free(d.accumulators);
    free(d.names);
}
