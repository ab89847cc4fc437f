#include "ops/split_master.h"

#include "blutrain/math.h"
#include "blutrain/optim.h"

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

static bt_fault run_step(const bt_call *call)
{
    bt_step_split_args args = {.count = bt_size(call, 'A'),
                               .compute_copy = call->in[0],
                               .remainder = call->in[1],
                               .direction = call->in[2],
                               .lr = call->in[3],
                               .decay = (float)call->node->attributes[0].real,
                               .new_compute_copy = call->out[0],
                               .new_remainder = call->out[1]};
    return BT_LAUNCH(call, step_split, &args);
}

const bt_op bt_op_step_split = {
    .name = "step_split",
    .signature = "A:bf16, w:i32, A:bf16, 1:f32 -> A:bf16, w:i32",
    .attributes = "decay:real",
    .reuses = {BT_BIT(0), BT_BIT(1)},
    .run = run_step,
};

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

/* What `master` was joined from, or {0}. */
static bt_split_weights parts_of(const bt_graph *g, bt_value master)
{
    const bt_node *join = bt_graph_io_of(g, master) ? NULL : bt_latest_producer(g, master);
    return join && join->op == &bt_op_join_master ? (bt_split_weights){join->in[0], join->in[1]}
                                                  : (bt_split_weights){0};
}

/* A bf16 direction, as Muon's is, comes from no kernel that the step could be fused into. */
bt_value bt_step_along(bt_graph *g, bt_value weights, bt_value direction, bt_value lr, double decay)
{
    const bt_type vector = {BT_BF16, bt_shape_of(g, weights)};
    const bt_type rate = {BT_F32, BT_DIMS({1, BT_ROLE_NONE})};
    const bool is_fusable =
        bt_type_equal(bt_type_of(g, direction), &vector) && bt_type_equal(bt_type_of(g, lr), &rate);
    const bt_split_weights split = is_fusable ? parts_of(g, weights) : (bt_split_weights){0};
    if (split.remainder) {
        bt_node node = {&bt_op_step_split,
                        .in = {split.compute_copy, split.remainder, direction, lr},
                        .attributes = {{.real = decay}}};
        node = bt_emit(g, node);
        return bt_join_master(g, (bt_split_weights){node.out[0], node.out[1]});
    }
    bt_value decayed = bt_multiply(g, weights, bt_plus(g, bt_times(g, lr, -decay), 1));
    return bt_subtract(g, decayed, bt_multiply(g, direction, lr));
}

bt_split_weights bt_split_master(bt_graph *g, bt_value master)
{
    const bt_split_weights parts = parts_of(g, master);
    if (parts.remainder)
        return parts;
    const bt_shape shape = bt_shape_of(g, master);
    const bt_dim words = {bt_remainder_words(bt_shape_elements(&shape)), BT_ROLE_NONE};
    bt_node node = {&bt_op_split_master, .in = {master}, .attributes = {{.dim = words}}};
    node = bt_emit(g, node);
    return (bt_split_weights){node.out[0], node.out[1]};
}
