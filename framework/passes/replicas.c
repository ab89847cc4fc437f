/* The collectives that replicas need once a step, in place. The last micro-batch reduces each
 * matrix's gradient as soon as it has added to it. Under ZeRO 1 and 2 the first micro-batch gathers
 * each matrix that the last update changed, just before it reads it.
 *
 * In a pipeline that would hold up the other stages, so there they are programs of their own, which
 * run beside the stage's actions. */
#include <stdlib.h>

#include "ops/collective.h"
#include "passes/parallel.h"

typedef struct {
    bt_graph *g;
    const bt_mesh *mesh;
    struct matrix {
        bt_graph_io *gradient; /* whose final sum the value is */
        bt_graph_io *weight;   /* of that gradient, or that the value is and is to be gathered */
    } * values;
} replicas_pass;

static void run_only_in(const replicas_pass *p, size_t first_node, uint8_t micro_batch)
{
    for (size_t i = first_node; i < p->g->nodes.count; i++)
        p->g->nodes.items[i].schedule.only_in = micro_batch;
}

static void reduce(const replicas_pass *p, bt_graph_io *gradient, const bt_graph_io *weight)
{
    bt_graph *g = p->g;
    const bt_mesh *mesh = p->mesh;
    const size_t first_node = g->nodes.count;
    const bt_axis replicas = bt_replicas_of(mesh, &weight->extent.whole);
    const bt_shape shape = bt_shape_of(g, gradient->out);
    bt_collective sum = {mesh->zero ? &bt_op_reduce_own_shard : &bt_op_all_reduce, replicas,
                         BT_NO_DIM, BT_NO_DIM, .in_bf16 = mesh->bf16_reduce};
    if (mesh->zero < 2)
        gradient->out = bt_communicate(g, mesh, sum, gradient->out, shape);
    sum.op = &bt_op_all_reduce;
    sum.axis = BT_AXIS_REPLICATE;
    gradient->out = mesh->shard && mesh->zero == 1
                        ? bt_all_reduce_own_shard(g, mesh, replicas, gradient->out)
                        : bt_communicate(g, mesh, sum, gradient->out, shape);
    run_only_in(p, first_node, BT_LAST_MICRO_BATCH);
}

static bt_value gathered(const replicas_pass *p, bt_graph_io *weight)
{
    const size_t first_node = p->g->nodes.count;
    const bt_collective gather = {&bt_op_all_gather_in_place,
                                  bt_replicas_of(p->mesh, &weight->extent.whole), BT_NO_DIM,
                                  .gathered = BT_NO_DIM};
    if (!weight->out)
        weight->out =
            bt_communicate(p->g, p->mesh, gather, weight->in, bt_shape_of(p->g, weight->in));
    run_only_in(p, first_node, BT_FIRST_MICRO_BATCH);
    return weight->out;
}

static void sweep(const replicas_pass *p, bt_node_list nodes)
{
    const bt_node *unexamined = nodes.items;
    BT_EACH(node, nodes) {
        p->g->origin = node->origin;
        for (int i = 0; i < BT_INPUT_SLOTS; i++)
            if (p->values[node->in[i]].weight && !p->values[node->in[i]].gradient)
                node->in[i] = gathered(p, p->values[node->in[i]].weight);
        bt_graph_keep(p->g, node);
        /* Reductions start only in the backward pass, though the fused LM head makes its gradient
         * in the forward pass. */
        for (; node->origin.phase != BT_PHASE_FORWARD && unexamined <= node; unexamined++)
            for (int i = 0; i < BT_MAX_OUTPUTS; i++)
                if (p->values[unexamined->out[i]].gradient)
                    reduce(p, p->values[unexamined->out[i]].gradient,
                           p->values[unexamined->out[i]].weight);
    }
}

/* Under ZB-V one rank has both ends of a tied embedding, and the first chunk ends last. */
static bt_graph_io *reduced_weight(const bt_graph *g, const bt_mesh *mesh, int chunk,
                                   const bt_graph_io *io)
{
    bt_graph_io *weight =
        io->kind == BT_IO_GRADIENT ? bt_graph_io_find(g, io->name.text, BT_IO_WEIGHT) : NULL;
    return weight && !(weight->tied && mesh->zero_bubble && chunk > 0) ? weight : NULL;
}

static bool is_gathered(const bt_mesh *mesh, const bt_graph_io *io)
{
    return io->kind == BT_IO_WEIGHT && !io->frozen && !io->in_base &&
           (mesh->zero == 1 || mesh->zero == 2) &&
           bt_mesh_size(mesh, bt_replicas_of(mesh, &io->extent.whole)) > 1;
}

void bt_synchronise_replicas(bt_graph *g, const bt_mesh *mesh)
{
    const replicas_pass p = {g, mesh, calloc(g->types.count, sizeof *p.values)};
    if (!p.values) {
        bt_graph_fail_allocation(g);
        return;
    }
    BT_EACH(io, g->ios) {
        if (reduced_weight(g, mesh, 0, io))
            p.values[io->out] = (struct matrix){io, reduced_weight(g, mesh, 0, io)};
        if (is_gathered(mesh, io))
            p.values[io->in].weight = io;
    }
    const struct bt_origin outside = g->origin;
    bt_node_list nodes = bt_graph_take_nodes(g);
    sweep(&p, nodes);
    g->origin = outside;
    bt_graph_recycle_nodes(g, nodes);
    free(p.values);
}

void bt_trace_replica_collectives(bt_graph *g, const bt_graph *of_chunk, const bt_mesh *mesh,
                                  int chunk, bool gathers)
{
    const replicas_pass p = {g, .mesh = mesh};
    BT_EACH(io, of_chunk->ios) {
        const bt_graph_io *weight = gathers ? (is_gathered(mesh, io) ? io : NULL)
                                            : reduced_weight(of_chunk, mesh, chunk, io);
        if (!weight || !bt_graph_io_add(g, *io, *bt_graph_io_type(of_chunk, io)))
            continue;
        bt_graph_io *own = &g->ios.items[g->ios.count - 1];
        own->out = gathers ? BT_NONE : own->in;
        if (gathers)
            gathered(&p, own);
        else
            reduce(&p, own, weight);
    }
    BT_EACH(node, g->nodes)
        node->schedule.only_in = 0;
}
