/* What a step need not do in each of its micro-batches, where one program runs them all in a row.
 */
#include <stdlib.h>

#include "graph/usage.h"
#include "passes/passes.h"

typedef struct {
    bool invariant; /* it follows from the weights alone */
    bool read;      /* by a node that runs in every micro-batch */
} value_state;

static bool is_invariant(const bt_node *node, const value_state *values)
{
    bool invariant = !node->op->communicates;
    for (int i = 0; i < BT_INPUT_SLOTS; i++)
        invariant &= !node->in[i] || values[node->in[i]].invariant;
    return invariant;
}

/* Returns the index of the forward pass's last GEMM, at which all saved activations are live. */
static int32_t find_invariants(const bt_graph *g, value_state *values)
{
    int32_t last_gemm = 0;
    BT_EACH(io, g->ios)
        values[io->in].invariant = bt_graph_io_is_parameter(io);
    BT_EACH(node, g->nodes) {
        if (node->origin.phase != BT_PHASE_FORWARD)
            continue;
        last_gemm = node->op->flops ? (int32_t)(node - g->nodes.items) : last_gemm;
        for (int i = 0; i < BT_MAX_OUTPUTS; i++)
            if (node->out[i])
                values[node->out[i]].invariant = is_invariant(node, values);
    }
    return last_gemm;
}

/* A value that would be live at the peak anyway costs no memory when it lasts the whole step. */
static bool is_free_to_hoist(const bt_node *node, const value_state *values, const bt_usage *usage,
                             int32_t peak)
{
    for (int i = 0; i < BT_MAX_OUTPUTS; i++) {
        const bt_value out = node->out[i];
        if (out && (!values[out].invariant || usage[out].last_use == BT_AFTER_GRAPH ||
                    (values[out].read && usage[out].last_use < peak)))
            return false;
    }
    return true;
}

void bt_hoist_invariants(bt_graph *g)
{
    bt_usage *usage = bt_usage_find(g);
    value_state *values = usage ? calloc(g->types.count, sizeof *values) : NULL;
    if (!values) {
        bt_graph_fail_allocation(g);
        free(usage);
        return;
    }
    const int32_t peak = find_invariants(g, values);
    for (size_t index = g->nodes.count; index-- > 0;) {
        bt_node *node = &g->nodes.items[index];
        const bool hoists = is_free_to_hoist(node, values, usage, peak);
        node->schedule.only_in = hoists ? BT_FIRST_MICRO_BATCH : 0;
        for (int i = 0; i < BT_INPUT_SLOTS && !hoists; i++)
            values[node->in[i]].read = true;
    }
    free(usage);
    free(values);
}

void bt_overwrite_gradients(bt_graph *g)
{
    bt_usage *usage = bt_usage_find(g);
    if (!usage)
        return;
    BT_EACH(io, g->ios) {
        if (io->kind != BT_IO_GRADIENT || usage[io->in].uses != 1 ||
            usage[io->in].last_use == BT_AFTER_GRAPH)
            continue;
        bt_node *first = &g->nodes.items[usage[io->in].last_use];
        for (int i = 0; i < BT_MAX_OUTPUTS && !first->op->communicates; i++)
            if (first->in[BT_RESIDUAL(i)] == io->in) {
                first->schedule.overwrites |= BT_BIT(i);
                io->overwritten = true;
            }
    }
    free(usage);
}
