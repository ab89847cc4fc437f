/* Unpacks a frozen matrix from its NF4 [w]ords. */
#include <stdio.h>

#include "ops/ops.h"

static bt_fault run(const bt_call *call)
{
    bt_nf4_unpack_args args = {(bt_real)call->node->attributes[0].integer,
                               bt_size(call, 'w') / BT_NF4_BLOCK_WORDS, call->in[0], call->out[0]};
    return BT_LAUNCH(call, nf4_unpack, &args);
}

const bt_op bt_op_nf4_unpack = {.name = "nf4_unpack", .attributes = "type:integer", .run = run};

bt_value bt_nf4_unpack(bt_graph *g, bt_value words, bt_type type)
{
    bt_node node = {&bt_op_nf4_unpack, .in = {words}, .attributes = {{bt_real_of(type.dtype)}}};
    snprintf(node.form.signature, sizeof node.form.signature, "w:i32 -> A:%s",
             bt_dtype_name(type.dtype));
    return bt_emit_as(g, node, type);
}
