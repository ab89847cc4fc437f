/* Collectives. Only passes add them: no model does. */
#include "ops/ops.h"

static bt_fault run_all_reduce(const bt_call *call)
{
    const bt_group *group = call->group;
    return group->transport->all_reduce(group->link, &call->launch, call->in[0], call->out[0],
                                        bt_size(call, 'A'));
}

const bt_op bt_op_all_reduce = {
    .name = "all_reduce",
    .signature = "A:f32 -> A:f32",
    .reuses = {BT_BIT(0)},
    .run = run_all_reduce,
};
