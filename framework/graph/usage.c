#include "graph/usage.h"

#include <stdlib.h>

bt_usage *bt_usage_find(bt_graph *g)
{
    bt_usage *usage = bt_graph_failed(g) ? NULL : calloc(g->types.count, sizeof *usage);
    if (!usage) {
        bt_graph_fail_allocation(g);
        return NULL;
    }
    for (size_t value = 0; value < g->types.count; value++)
        usage[value].producer = usage[value].last_use = BT_BEFORE_GRAPH;

    for (int32_t index = 0; index < (int32_t)g->nodes.count; index++) {
        const bt_node *node = &g->nodes.items[index];
        for (int i = 0; i < BT_INPUT_SLOTS; i++) {
            bt_usage *input = &usage[node->in[i]];
            if (!node->in[i])
                continue;
            input->last_use = index;
            if (input->uses++ == 0)
                input->first_use = index;
        }
        for (int i = 0; i < BT_MAX_OUTPUTS; i++)
            if (node->out[i])
                usage[node->out[i]] = (bt_usage){index, i, .last_use = index};
    }
    BT_EACH(io, g->ios) {
        usage[io->out].last_use = BT_AFTER_GRAPH;
        usage[io->out].uses++;
    }
    return usage;
}

static unsigned reusable_slots(const bt_node *node, int output)
{
    unsigned slots = node->op->reuses[output];
    for (int i = 0; node->op->may_reuse && i < BT_MAX_OPERANDS; i++)
        if (!node->in[i] || !node->op->may_reuse(node, output, i))
            slots &= ~BT_BIT(i);
    return slots | BT_BIT(BT_RESIDUAL(output));
}

bool bt_node_may_overwrite(const bt_node *node, int output, bt_value input)
{
    for (int i = 0; i < BT_INPUT_SLOTS; i++)
        if (node->in[i] == input && !(reusable_slots(node, output) & BT_BIT(i)))
            return false;
    return true;
}
