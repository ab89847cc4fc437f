/* ZeRO 2 and ZeRO 3 (FSDP). Each matrix's gradient is reduce-scattered into this replica's shard,
 * and under ZeRO 3 the matrix is all-gathered where a block reads it. Norm weights and biases stay
 * replicated: they are too small to be worth a collective each. ZeRO 1 is in replicas.c. */
#include <stdlib.h>

#include "graph/usage.h"
#include "ops/collective.h"
#include "ops/fusions.h"
#include "passes/accumulators.h"
#include "passes/parallel.h"

/* A matrix, or its gradient, of which only a shard is stored. */
typedef struct {
    bt_value shard, gathered;
    int blocks_begun; /* where it was last gathered */
    bool backward;
    bt_axis replicas; /* by the traced shape, since a packed matrix's has no roles */
} matrix;

typedef struct {
    bt_graph *g;
    const bt_mesh *mesh;
    int *accumulators;
    matrix *matrices; /* by value */
} zero_pass;

static bt_axis replicas_of(const zero_pass *s, bt_value whole)
{
    return bt_replicas_of(s->mesh, &bt_type_of(s->g, whole)->shape);
}

static bool is_sharded(const zero_pass *s, const bt_graph_io *io)
{
    return io && io->kind == BT_IO_WEIGHT &&
           bt_mesh_size(s->mesh, bt_replicas_of(s->mesh, &io->extent.whole)) > 1;
}

static bt_value new_shard(const zero_pass *s, bt_value whole, bt_axis replicas)
{
    bt_type type = *bt_type_of(s->g, whole);
    type.shape = bt_shard_shape(s->mesh, replicas, &type.shape);
    return bt_value_create(s->g, type);
}

/* All-gathers a matrix once for each block and direction, so that it is whole only while its block
 * runs. */
static bt_value gathered(const zero_pass *s, bt_value whole, struct bt_origin origin)
{
    matrix *m = &s->matrices[whole];
    bool backward = origin.phase != BT_PHASE_FORWARD;
    if (!m->gathered || m->blocks_begun != origin.blocks_begun || m->backward != backward)
        *m = (matrix){
            m->shard,
            bt_gather_shards(s->g, s->mesh, m->replicas, m->shard, bt_shape_of(s->g, whole)),
            origin.blocks_begun, backward, m->replicas};
    return m->gathered;
}

static bt_graph_io *matrix_gradient_of(const zero_pass *s, const bt_node *node)
{
    int index = s->accumulators[node->out[0]];
    bt_graph_io *io = index == BT_NO_IO ? NULL : &s->g->ios.items[index];
    bool of_matrix = io && io->kind == BT_IO_GRADIENT &&
                     is_sharded(s, bt_graph_io_find(s->g, io->name.text, BT_IO_WEIGHT));
    return of_matrix ? io : NULL;
}

/* Sums a micro-batch's contributions to a gradient apart from the accumulator, and then
 * reduce-scatters that sum into the stored shard. */
static void add_to_gradient(const zero_pass *s, bt_graph_io *io, bt_node addition)
{
    matrix *sum = &s->matrices[io->in];
    bt_value end = io->out;
    if (sum->gathered) {
        addition.in[0] = sum->gathered;
        bt_graph_append(s->g, addition);
    }
    sum->gathered = sum->gathered ? addition.out[0] : addition.in[1];
    if (addition.out[0] != end)
        return;
    bt_value scattered =
        bt_take_shard(s->g, s->mesh, replicas_of(s, end), &bt_op_reduce_scatter, sum->gathered);
    io->in = new_shard(s, end, replicas_of(s, end));
    io->out = bt_add(s->g, io->in, scattered);
}

static void rewrite(const zero_pass *s, bt_node_list nodes)
{
    BT_EACH(io, s->g->ios) {
        if (!is_sharded(s, io) || s->mesh->zero < 3)
            continue;
        matrix *m = &s->matrices[io->in];
        m->replicas = bt_replicas_of(s->mesh, &io->extent.whole);
        io->in = m->shard = new_shard(s, io->in, m->replicas);
    }
    BT_EACH(original, nodes) {
        bt_node node = *original;
        s->g->origin = node.origin;
        for (int i = 0; i < BT_INPUT_SLOTS; i++)
            if (s->matrices[node.in[i]].shard)
                node.in[i] = gathered(s, node.in[i], node.origin);
        bt_graph_io *gradient = matrix_gradient_of(s, &node);
        if (gradient)
            add_to_gradient(s, gradient, node);
        else
            bt_graph_keep(s->g, &node);
    }
}

void bt_shard_storage(bt_graph *g, const bt_mesh *mesh)
{
    zero_pass s = {g, mesh, bt_accumulators_find(g), calloc(g->types.count, sizeof(matrix))};
    if (s.accumulators && s.matrices) {
        struct bt_origin outside = g->origin;
        bt_node_list nodes = bt_graph_take_nodes(g);
        rewrite(&s, nodes);
        bt_graph_recycle_nodes(g, nodes);
        bt_graph_io_reindex(g);
        g->origin = outside;
    } else {
        bt_graph_fail_allocation(g);
    }
    free(s.accumulators);
    free(s.matrices);
}

/* Whether the node is a GEMM that only a reduction reads, and that now rounds its result. */
static bool round_for_reduction(bt_graph *g, bt_node_list nodes, const bt_usage *usage,
                                bt_node *node)
{
    const bt_usage *own = &usage[node->out[0]];
    bt_axis axis;
    return own->uses == 1 && own->last_use != BT_AFTER_GRAPH &&
           nodes.items[own->last_use].op == &bt_op_reduce_scatter &&
           bt_node_is_collective(&nodes.items[own->last_use], &axis) &&
           bt_axis_is_of_replicas(axis) && bt_linear_round_weight_gradient(g, node);
}

void bt_round_gradients_in_gemms(bt_graph *g, const bt_mesh *mesh)
{
    bt_usage *usage = bt_usage_find(g);
    if (!usage)
        return;
    const struct bt_origin outside = g->origin;
    bt_node_list nodes = bt_graph_take_nodes(g);
    BT_EACH(node, nodes) {
        bt_axis axis;
        g->origin = node->origin;
        if (round_for_reduction(g, nodes, usage, node)) {
            bt_graph_append(g, *node);
        } else if (node->op == &bt_op_reduce_scatter && bt_node_is_collective(node, &axis) &&
                   bt_dtype_of(g, node->in[0]) != node->shared_dtype) {
            const bt_value shard = bt_take_shard(g, mesh, axis, node->op, node->in[0]);
            bt_graph_append(
                g, (bt_node){&bt_op_to_f32, {shard}, {node->out[0]}, .origin = node->origin});
        } else {
            bt_graph_keep(g, node);
        }
    }
    g->origin = outside;
    bt_graph_recycle_nodes(g, nodes);
    free(usage);
}
