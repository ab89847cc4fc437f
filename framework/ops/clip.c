/* Gradient clipping by global norm: the sum of squares, and the factor that follows from it. */
#include "blutrain/optim.h"
#include "ops/ops.h"

static bt_sum_args sum_args(const bt_call *call)
{
    return (bt_sum_args){
        .count = bt_size(call, 'A'),
        .squares = true,
        .x = call->in[0],
        .addend = call->in[BT_RESIDUAL(0)],
        .total = call->out[0],
    };
}

static bt_fault run_sum(const bt_call *call)
{
    bt_sum_args args = sum_args(call);
    return BT_LAUNCH(call, sum, &args);
}

static size_t sum_workspace(const bt_call *call)
{
    bt_sum_args args = sum_args(call);
    return bt_sum_workspace(&args, call->target);
}

const bt_op bt_op_sum_of_squares = {
    .name = "sum_of_squares",
    .signature = "A:f32 -> :f32",
    .accumulates = BT_BIT(0),
    .run = run_sum,
    .workspace = sum_workspace,
};

bt_value bt_sum_of_squares(bt_graph *g, bt_value x)
{
    return bt_emit(g, (bt_node){&bt_op_sum_of_squares, .in = {x}}).out[0];
}

enum { OUT_NORM, OUT_FACTOR };

static bt_fault run_clip(const bt_call *call)
{
    bt_clip_args args = {
        .limit = (float)call->node->attributes[0].real,
        .sum_of_squares = call->in[0],
        .norm = call->out[OUT_NORM],
        .factor = call->out[OUT_FACTOR],
    };
    return BT_LAUNCH(call, clip, &args);
}

const bt_op bt_op_clip = {
    .name = "clip",
    .signature = ":f32 -> :f32, :f32",
    .attributes = "limit:real",
    .run = run_clip,
};

bt_clipping bt_clip_factor(bt_graph *g, bt_value sum_of_squares, double limit)
{
    bt_node node = {&bt_op_clip, .in = {sum_of_squares}, .attributes = {{.real = limit}}};
    node = bt_emit(g, node);
    return (bt_clipping){node.out[OUT_NORM], node.out[OUT_FACTOR]};
}
