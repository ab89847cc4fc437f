/* Overlaps communication with compute. The collectives among replicas run on the communication
 * stream, each from its start to a `wait` node. ZeRO 3's all-gathers are prefetched one matrix
 * ahead, and the reduce-scatters of ZeRO 2 and 3 are awaited one matrix later. Under DDP and ZeRO
 * 1, a matrix's gradient is reduced as soon as the step's last micro-batch has added to it. */
#include <stdlib.h>

#include "ops/collective.h"
#include "passes/parallel.h"

typedef struct {
    bt_graph *g;
    const bt_mesh *mesh;
    bt_node_list nodes;
    bt_graph_io **unreduced; /* by value: the accumulator whose final sum it is, below ZeRO 2 */
    int events;
    bt_node gather; /* the wait for the all-gather in flight */
    bt_node scatter,
        addition; /* the reduce-scatter's wait, and the node that accumulates its result */
    bt_node_list reductions; /* their waits */
} overlapping;

static bool is_among_replicas(const bt_node *node, const bt_op *op)
{
    bt_axis axis;
    return node->op == op && bt_node_is_collective(node, &axis) && bt_axis_is_of_replicas(axis);
}

/* Appends the collective, and returns the wait that makes its output. */
static bt_node start(overlapping *o, bt_node collective)
{
    bt_node wait = collective;
    collective.out[0] = bt_value_create(o->g, *bt_type_of(o->g, wait.out[0]));
    collective.overlap.starts = wait.overlap.awaits = ++o->events;
    bt_graph_append(o->g, collective);
    wait.op = &bt_op_wait;
    wait.in[0] = collective.out[0];
    wait.in[1] = collective.op->reuses[0] ? BT_NONE : collective.in[0];
    return wait;
}

static void append_pending(const overlapping *o, bt_node *node)
{
    if (node->op)
        bt_graph_append(o->g, *node);
    node->op = NULL;
}

static bool is_forward(const bt_node *node)
{
    return node->origin.phase == BT_PHASE_FORWARD;
}

/* Never prefetches from the forward pass into the backward pass, since a pipeline's program pauses
 * between them. */
static void prefetch_gather(overlapping *o, const bt_node *node)
{
    if (!o->gather.op)
        o->gather = start(o, *node);
    append_pending(o, &o->gather);
    const bt_node *next = node + 1, *end = o->nodes.items + o->nodes.count;
    while (next < end && !is_among_replicas(next, &bt_op_all_gather))
        next++;
    if (next < end && is_forward(next) == is_forward(node))
        o->gather = start(o, *next);
}

static void finish_scatter(overlapping *o)
{
    append_pending(o, &o->scatter);
    append_pending(o, &o->addition);
}

static void start_reductions(overlapping *o, const bt_node *node)
{
    bt_graph *g = o->g;
    for (int i = 0; i < BT_MAX_OUTPUTS; i++) {
        bt_graph_io *io = node->out[i] ? o->unreduced[node->out[i]] : NULL;
        if (!io)
            continue;
        bt_collective sum = {o->mesh->zero ? &bt_op_reduce_own_shard : &bt_op_all_reduce,
                             bt_replicas_of(o->mesh, &io->extent.whole), BT_NO_DIM, BT_NO_DIM};
        io->out = bt_communicate(g, o->mesh, sum, io->out, bt_shape_of(g, io->out));
        if (io->out == node->out[i] || bt_graph_failed(g))
            continue;
        bt_node reduction = g->nodes.items[--g->nodes.count];
        reduction.overlap.last_micro_batch_only = true;
        if (!BT_PUSH(o->reductions, start(o, reduction)))
            bt_graph_fail_allocation(g);
    }
}

static void sweep(overlapping *o)
{
    const bt_node *unexamined = o->nodes.items;
    BT_EACH(node, o->nodes) {
        o->g->origin = node->origin;
        if (is_among_replicas(node, &bt_op_all_gather)) {
            prefetch_gather(o, node);
        } else if (is_among_replicas(node, &bt_op_reduce_scatter)) {
            finish_scatter(o);
            o->scatter = start(o, *node);
        } else if (o->scatter.op && node->in[1] == o->scatter.out[0]) {
            o->addition = *node;
        } else {
            bt_graph_keep(o->g, node);
        }
        /* Reductions start only in the backward pass, though the fused LM head makes its gradient
         * in the forward pass. */
        while (!is_forward(node) && unexamined <= node)
            start_reductions(o, unexamined++);
    }
    finish_scatter(o);
    BT_EACH(wait, o->reductions)
        bt_graph_append(o->g, *wait);
}

void bt_overlap(bt_graph *g, const bt_mesh *mesh)
{
    struct bt_origin outside = g->origin;
    overlapping o = {g, mesh, .unreduced = calloc(g->types.count, sizeof(bt_graph_io *))};
    if (!o.unreduced) {
        bt_graph_fail_allocation(g);
        return;
    }
    BT_EACH(io, g->ios)
        if (io->kind == BT_IO_GRADIENT && mesh->zero < 2 &&
            bt_graph_io_find(g, io->name.text, BT_IO_WEIGHT))
            o.unreduced[io->out] = io;
    o.nodes = bt_graph_take_nodes(g);
    sweep(&o);
    free(o.unreduced);
    g->origin = outside;
    free(o.nodes.items);
    free(o.reductions.items);
}
