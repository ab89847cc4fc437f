/* Dead-code elimination. */
#include <stdlib.h>

#include "graph/signature.h"
#include "graph/usage.h"
#include "passes/passes.h"

/* Whether any output is used. If so, drops the optional ones that are not. */
static bool trim_outputs(bt_graph *g, bt_node *node, const bt_usage *usage)
{
    unsigned used = 0, unused = 0;
    for (int i = 0; i < BT_MAX_OUTPUTS; i++)
        if (node->out[i])
            *(usage[node->out[i]].uses > 0 ? &used : &unused) |= BT_BIT(i);
    if (!used || !unused)
        return used;
    bt_inference inference = {0};
    bt_signature_infer(g, node, &inference, &g->error);
    for (int i = 0; i < BT_MAX_OUTPUTS; i++)
        if (unused & inference.optional & BT_BIT(i))
            node->out[i] = BT_NONE;
    return true;
}

void bt_prune(bt_graph *g)
{
    bt_usage *usage = bt_usage_find(g);
    if (!usage)
        return;
    const bt_node_list nodes = g->nodes;
    for (size_t index = nodes.count; index-- > 0;) {
        bt_node *node = &nodes.items[index];
        if (trim_outputs(g, node, usage))
            continue;
        for (int i = 0; i < BT_INPUT_SLOTS; i++)
            usage[node->in[i]].uses--;
        node->op = NULL;
    }
    size_t kept = 0;
    BT_EACH(node, nodes)
        if (node->op)
            nodes.items[kept++] = *node;
    g->nodes.count = kept;
    free(usage);
}
