#include "ops/call.h"

bt_call bt_call_describe(const bt_graph *g, const bt_node *node, bt_target target)
{
    return (bt_call){
        .node = node,
        .type = bt_real_of(node->shared_dtype),
        .tf32 = g->precision == BT_PRECISION_TF32,
        .target = target,
    };
}
