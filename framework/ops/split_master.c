#include "ops/split_master.h"

static bt_fault run_join(const bt_call *call)
{
    bt_join_master_args args = {bt_size(call, 'A'), call->out[0], call->in[0], call->in[1]};
    return BT_LAUNCH(call, join_master, &args);
}

static bt_fault run_split(const bt_call *call)
{
    bt_split_master_args args = {bt_size(call, 'A'), call->in[0], call->out[0], call->out[1]};
    return BT_LAUNCH(call, split_master, &args);
}

const bt_op bt_op_join_master = {
    .name = "join_master",
    .signature = "A:bf16, w:i32 -> A:f32",
    .run = run_join,
};

const bt_op bt_op_split_master = {
    .name = "split_master",
    .signature = "A:f32 -> A:bf16, w:i32",
    .attributes = "w:dim",
    .run = run_split,
};

bt_value bt_join_master(bt_graph *g, bt_split_weights split)
{
    bt_node node = {&bt_op_join_master, .in = {split.compute_copy, split.remainder}};
    return bt_emit(g, node).out[0];
}

bt_split_weights bt_split_master(bt_graph *g, bt_value master)
{
    const bt_shape shape = bt_shape_of(g, master);
    const bt_dim words = {bt_remainder_words(bt_shape_elements(&shape)), BT_ROLE_NONE};
    bt_node node = {&bt_op_split_master, .in = {master}, .attributes = {{.dim = words}}};
    node = bt_emit(g, node);
    return (bt_split_weights){node.out[0], node.out[1]};
}
