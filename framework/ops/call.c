#include "ops/call.h"

bt_call bt_call_describe(const bt_graph *g, const bt_node *node, bt_target target)
{
    return (bt_call){
        .graph = g,
        .node = node,
        .type = bt_real_of(node->shared_dtype),
        .tf32 = g->precision == BT_PRECISION_TF32,
        .target = target,
        .generated = g->generated.items,
        .rope_tables = g->rope_tables.items,
    };
}

size_t bt_call_workspace(bt_call call)
{
    static _Alignas(256) char somewhere[1];
    const bt_node *node = call.node;
    call.launch = (bt_launch){.workspace = somewhere};
    for (int i = 0; i < BT_INPUT_SLOTS; i++)
        call.in[i] = node->in[i] ? somewhere : NULL;
    for (int i = 0; i < BT_MAX_OUTPUTS; i++)
        call.out[i] = node->out[i] ? somewhere : NULL;
    return node->op->workspace ? node->op->workspace(&call) : 0;
}
