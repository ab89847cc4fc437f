#include "graph/autodiff.h"

#include <stdlib.h>

#include "blutrain/ops.h"

typedef struct {
    bool wanted;       /* the value depends on a parameter */
    bt_value gradient; /* the sum of the contributions so far */
} adjoint;

/* A parameter's gradient starts from its accumulator, so that each contribution can be added in
 * place. */
static void add_accumulators(bt_graph *g, size_t io_count, adjoint *adjoints)
{
    for (size_t i = 0; i < io_count; i++) {
        bt_graph_io parameter = g->ios.items[i];
        if (!bt_graph_io_is_parameter(&parameter) || parameter.frozen)
            continue;
        bt_type type = {BT_F32, bt_shape_of(g, parameter.in)};
        bt_graph_io accumulator = {.name = parameter.name, .kind = BT_IO_GRADIENT};
        adjoints[parameter.in] = (adjoint){true, bt_graph_io_add(g, accumulator, type)};
    }
}

static void store_accumulators(bt_graph *g, const adjoint *adjoints)
{
    BT_EACH(parameter, g->ios)
        if (bt_graph_io_is_parameter(parameter) && !parameter->frozen)
            bt_graph_io_find(g, parameter->name.text, BT_IO_GRADIENT)->out =
                adjoints[parameter->in].gradient;
}

static void mark_wanted(const bt_graph *g, adjoint *adjoints)
{
    BT_EACH(node, g->nodes) {
        bool wanted = false;
        for (int i = 0; i < BT_MAX_OPERANDS; i++)
            wanted |= adjoints[node->in[i]].wanted;
        for (int i = 0; i < BT_MAX_OUTPUTS; i++)
            if (node->out[i] && !(node->op->auxiliary & BT_BIT(i)) &&
                bt_dtype_is_real(bt_dtype_of(g, node->out[i])))
                adjoints[node->out[i]].wanted = wanted;
    }
}

static void contribute(bt_graph *g, adjoint *adjoints, bt_value value, bt_value contribution)
{
    if (!contribution || !adjoints[value].wanted)
        return;
    bt_value sum = adjoints[value].gradient;
    contribution = bt_cast(g, contribution, bt_dtype_of(g, sum ? sum : value));
    adjoints[value].gradient = sum ? bt_add(g, sum, contribution) : contribution;
}

/* The node is passed by value, since the gradient rule's new nodes may reallocate the node list. */
static void differentiate_node(bt_graph *g, adjoint *adjoints, bt_node node)
{
    bt_value d_out[BT_MAX_OUTPUTS], d_in[BT_MAX_OPERANDS] = {BT_NONE};
    bool reached = false;
    for (int i = 0; i < BT_MAX_OUTPUTS; i++) {
        d_out[i] = adjoints[node.out[i]].gradient;
        reached |= d_out[i] != BT_NONE;
    }
    if (!reached)
        return;
    g->origin = node.origin;
    g->origin.phase = BT_PHASE_BACKWARD;
    if (node.op->gradient)
        node.op->gradient(g, &node, d_out, d_in);
    else
        bt_graph_fail(g, "%s has no gradient, but the loss depends on it", node.op->name);
    for (int i = 0; i < BT_MAX_OPERANDS; i++)
        contribute(g, adjoints, node.in[i], d_in[i]);
}

void bt_differentiate(bt_graph *g, bt_value output, bt_value seed)
{
    adjoint *adjoints = bt_graph_failed(g) ? NULL : calloc(g->types.count, sizeof *adjoints);
    if (!adjoints) {
        bt_graph_fail_allocation(g);
        return;
    }
    struct bt_origin outside = g->origin;
    size_t forward_nodes = g->nodes.count;
    add_accumulators(g, g->ios.count, adjoints);
    mark_wanted(g, adjoints);

    g->origin.phase = BT_PHASE_BACKWARD;
    if (!seed)
        seed = g->unit = bt_constant(g, 1);
    if (!bt_type_equal(bt_type_of(g, output), bt_type_of(g, seed)))
        bt_graph_fail(g, "a gradient of type %s cannot belong to %s",
                      bt_type_text(bt_type_of(g, seed)).text,
                      bt_type_text(bt_type_of(g, output)).text);
    contribute(g, adjoints, output, seed);
    BT_EACH(aux, g->aux_losses)
        contribute(g, adjoints, aux->term, aux->seed);
    for (size_t i = forward_nodes; i-- > 0 && !bt_graph_failed(g);)
        differentiate_node(g, adjoints, g->nodes.items[i]);

    if (!bt_graph_failed(g))
        store_accumulators(g, adjoints);
    g->origin = outside;
    free(adjoints);
}
