/* Muon's orthogonalisation (Jordan and others, 2024), with the scale of Liu and others
 * (arXiv:2502.16982). */
#include "ops/newton_schulz.h"

#include <stdlib.h>

#include "blutrain/math.h"
#include "blutrain/optim.h"

/* Each member of a batch is a stack of [m]atrices and their inverse norms. */
enum { MEMBER_OPERANDS = 2, SHORTEST_SIDE = 256 };

/* The workspace is 4 to 12 bytes for each of these. */
static const int64_t batch_elements = (int64_t)1 << 28;

static bt_newton_schulz_args args_of(const bt_call *call)
{
    bt_newton_schulz_args args = {.matrices = bt_size(call, 'm'),
                                  .rows = bt_size(call, 'r'),
                                  .columns = bt_size(call, 'c'),
                                  .scale = (float)call->node->attributes[0].real};
    for (size_t i = 0; i < BT_NEWTON_SCHULZ_BATCH; i++) {
        if (!call->node->out[i])
            continue;
        args.x[args.members] = call->in[MEMBER_OPERANDS * i];
        args.inverse_norms[args.members] = call->in[MEMBER_OPERANDS * i + 1];
        args.y[args.members++] = call->out[i];
    }
    return args;
}

static bt_fault run(const bt_call *call)
{
    const bt_newton_schulz_args args = args_of(call);
    return BT_LAUNCH(call, newton_schulz, &args);
}

static size_t workspace(const bt_call *call)
{
    const bt_newton_schulz_args args = args_of(call);
    return bt_newton_schulz_workspace(&args, call->target);
}

/* As Hopper does it: two passes over the matrix each way, and 14 products of small symmetric ones.
 */
static double flops(const bt_node *node)
{
    const double side = (double)BT_MIN(bt_node_extent(node, 'r'), bt_node_extent(node, 'c'));
    double members = 0;
    for (int i = 0; i < BT_NEWTON_SCHULZ_BATCH; i++)
        members += node->out[i] != BT_NONE;
    return members * side *
           (6 * bt_node_volume(node, "mrc") + 14 * bt_node_volume(node, "m") * side * side);
}

#define MEMBER ", mrc:bf16?, m:f32?"
#define RESULT ", mrc:bf16?"

const bt_op bt_op_newton_schulz = {
    .name = "newton_schulz",
    .signature = "mrc:bf16, m:f32" MEMBER MEMBER MEMBER MEMBER MEMBER
                 " -> mrc:bf16" RESULT RESULT RESULT RESULT RESULT,
    .attributes = "scale:real",
    .reuses = {BT_BIT(0), BT_BIT(2), BT_BIT(4), BT_BIT(6), BT_BIT(8), BT_BIT(10)},
    .run = run,
    .workspace = workspace,
    .flops = flops,
};

static bt_shape as_matrices(bt_shape shape, int contracted)
{
    bt_shape stack = BT_DIMS({1, BT_ROLE_NONE}, {1, BT_ROLE_NONE}, {1, BT_ROLE_NONE});
    for (int dim = 0; dim < shape.rank; dim++) {
        int place = shape.dims[dim].role == BT_ROLE_EXPERT ? 0
                    : dim < shape.rank - contracted        ? 1
                                                           : 2;
        stack.dims[place].size *= shape.dims[dim].size;
    }
    return stack;
}

/* It squares x along its longer side, which gives the smaller Gram matrix. */
static bt_value iterate(bt_graph *g, bt_value x, bool tall)
{
    bt_value square = bt_matmul(g, x, x, tall ? BT_FIRST_TRANSPOSED : BT_SECOND_TRANSPOSED);
    bt_value lower = bt_times(g, square, BT_NEWTON_SCHULZ_CUBIC);
    bt_value scaled = bt_times(g, square, BT_NEWTON_SCHULZ_QUINTIC);
    bt_value factor = bt_add(g, lower, bt_matmul(g, scaled, square, BT_SECOND_TRANSPOSED));
    bt_value kept = bt_times(g, x, BT_NEWTON_SCHULZ_LINEAR);
    return bt_add(g, kept,
                  tall ? bt_matmul(g, x, factor, BT_SECOND_TRANSPOSED)
                       : bt_matmul(g, factor, x, BT_PLAIN));
}

bt_value bt_orthogonalise(bt_graph *g, bt_value matrix, int contracted)
{
    const bt_shape shape = bt_shape_of(g, matrix), stack = as_matrices(shape, contracted);
    const int64_t rows = stack.dims[1].size, columns = stack.dims[2].size;
    const double scale = 0.2 * sqrt((double)BT_MAX(rows, columns));
    bt_value x = bt_reshape(g, matrix, stack);
    bt_value squares =
        bt_sum(g, bt_sum(g, bt_power(g, bt_cast(g, x, BT_F32), 2), 2, true), 1, true);
    bt_value norms = bt_plus(g, bt_sqrt(g, squares), 1e-20);
    /* The op has no gradient, which only an update is sure not to need. */
    if (g->is_update && bt_dtype_of(g, x) == BT_BF16 && BT_MIN(rows, columns) >= SHORTEST_SIDE &&
        (rows | columns) % 8 == 0) {
        norms = bt_reshape(g, bt_divide(g, bt_constant(g, 1), norms), BT_DIMS(stack.dims[0]));
        const bt_node node = {&bt_op_newton_schulz, .in = {x, norms},
                              .attributes = {{.real = scale}}};
        return bt_reshape(g, bt_emit_as(g, node, *bt_type_of(g, x)), shape);
    }
    x = bt_cast(g, bt_divide(g, x, norms), bt_dtype_of(g, matrix));
    for (int i = 0; i < BT_NEWTON_SCHULZ_ITERATIONS; i++)
        x = iterate(g, x, rows > columns);
    return bt_reshape(g, bt_times(g, x, scale), shape);
}

int bt_newton_schulz_batch(int64_t elements)
{
    return (int)BT_MAX(BT_MIN(batch_elements / BT_MAX(elements, 1), BT_NEWTON_SCHULZ_BATCH), 1);
}

/* Marks the nodes and values that must follow the batch, and fills that in. False if there can be
 * none. Across buckets only a metric's accumulator leads from a late node to an early one. */
static bool collect(const bt_graph *g, const size_t *starts, int count, bool *is_late,
                    bt_node *batch)
{
    size_t members = 0, begun = 0;
    for (size_t index = starts[0]; index < g->nodes.count; index++) {
        const bt_node *node = &g->nodes.items[index];
        begun += begun < (size_t)count && index == starts[begun];
        bool late = members == begun;
        for (int slot = 0; slot < BT_INPUT_SLOTS; slot++)
            late |= is_late[node->in[slot]];
        if (node->op == &bt_op_newton_schulz) {
            if (members == 0)
                *batch = *node;
            if (late || !bt_type_equal(bt_type_of(g, node->in[0]), bt_type_of(g, batch->in[0])))
                return false;
            memcpy(&batch->in[MEMBER_OPERANDS * members], node->in,
                   MEMBER_OPERANDS * sizeof(bt_value));
            batch->out[members++] = node->out[0];
            late = true;
        }
        for (int i = 0; i < BT_MAX_OUTPUTS; i++)
            is_late[node->out[i]] = late && node->out[i];
    }
    return members == (size_t)count;
}

void bt_batch_newton_schulz(bt_graph *g, const size_t *starts, int count)
{
    const size_t total = g->nodes.count - starts[0];
    bool *is_late = calloc(g->types.count, sizeof *is_late);
    bt_node *nodes = calloc(total + 1, sizeof *nodes), batch;
    if (!is_late || !nodes) {
        bt_graph_fail_allocation(g);
    } else if (!bt_graph_failed(g) && collect(g, starts, count, is_late, &batch)) {
        memcpy(nodes, g->nodes.items + starts[0], total * sizeof *nodes);
        g->nodes.count = starts[0];
        for (int late = 0; late < 2; late++) {
            if (late)
                bt_graph_keep(g, &batch);
            for (const bt_node *node = nodes; node < nodes + total; node++)
                if (node->op != &bt_op_newton_schulz && is_late[node->out[0]] == late)
                    bt_graph_keep(g, node);
        }
    }
    free(is_late);
    free(nodes);
}
