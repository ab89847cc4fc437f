#include <stdlib.h>

#include "graph/inspect.h"
#include "graph/signature.h"

/* What is wrong with one of the node's outputs, or NULL. */
static const char *output_flaw(const bt_graph *g, const bt_node *node, int index,
                               const bt_inference *expected)
{
    bt_value output = node->out[index], residual = node->in[BT_RESIDUAL(index)];
    if (!output) {
        bool required = index < expected->outputs && !(expected->optional & BT_BIT(index));
        return required || residual ? "lacks an output" : NULL;
    }
    if (index >= expected->outputs ||
        !bt_type_equal(bt_type_of(g, output), &expected->types[index]))
        return "has an output that its signature does not give";
    if (residual && !(node->op->accumulates & BT_BIT(index)))
        return "cannot take a fused residual";
    if (residual && !bt_type_equal(bt_type_of(g, residual), bt_type_of(g, output)))
        return "has a fused residual unlike its output";
    return NULL;
}

static bool same_extents(const bt_node *a, const bt_node *b)
{
    bool same = a->shared_dtype == b->shared_dtype;
    for (int i = 0; i < BT_MAX_LETTERS; i++)
        same &= a->extents[i].letter == b->extents[i].letter &&
                a->extents[i].elements == b->extents[i].elements;
    return same;
}

static const char *node_flaw(const bt_graph *g, const bt_node *given, bool *made)
{
    bt_node node = *given;
    bt_inference expected;
    bt_error mismatch;
    for (int i = 0; i < BT_INPUT_SLOTS; i++)
        if (node.in[i] && !made[node.in[i]])
            return "uses a value that is not made before it";
    if (bt_signature_infer(g, &node, &expected, &mismatch) != BT_OK)
        return "has operands that its signature does not take";
    if (!same_extents(&node, given))
        return "has the extents of other operands";
    for (int i = 0; i < BT_MAX_OUTPUTS; i++) {
        const char *flaw = output_flaw(g, &node, i, &expected);
        if (flaw)
            return flaw;
        if (node.out[i] && made[node.out[i]])
            return "makes a value a second time";
        made[node.out[i]] = true;
    }
    return NULL;
}

static void verify_result(bt_graph *g, const bt_graph_io *io, const bool *made)
{
    if (!made[io->out])
        bt_graph_fail(g, "nothing makes the result %s", io->name.text);
    if (io->in && !bt_type_equal(bt_type_of(g, io->in), bt_type_of(g, io->out)))
        bt_graph_fail(g, "%s is overwritten by a value of another type", io->name.text);
}

void bt_graph_verify(bt_graph *g)
{
    bool *made = bt_graph_failed(g) ? NULL : calloc(g->types.count, sizeof *made);
    if (!made) {
        bt_graph_fail_allocation(g);
        return;
    }
    if (g->depth > 0)
        bt_graph_fail(g, "this scope is never ended: call bt_scope_end");
    BT_EACH(io, g->ios)
        made[io->in] = true;
    BT_EACH(node, g->nodes) {
        const char *flaw = node_flaw(g, node, made);
        if (flaw)
            bt_graph_fail(g, "node %td (%s%s) %s", node - g->nodes.items,
                          g->scopes.items[node->origin.scope].text, node->op->name, flaw);
    }
    BT_EACH(io, g->ios)
        if (io->out)
            verify_result(g, io, made);
    free(made);
}
