/* The recurrent part of an LSTM, as one op over whole sequences. The time dim cannot be sharded. */
#include "blutrain/signals.h"
#include "ops/ops.h"

enum { IN_INPUTS, IN_WEIGHT };
enum { OUT_Y, OUT_GATES, OUT_CELLS, OUT_PREVIOUS };
enum { BACKWARD_DY, BACKWARD_WEIGHT, BACKWARD_GATES, BACKWARD_CELLS };
enum { GEMM_D_INPUTS, GEMM_PREVIOUS };

static bt_lstm_shape shape_of(const bt_call *call)
{
    return (bt_lstm_shape){call->type,         call->tf32,         bt_size(call, 'b'),
                           bt_size(call, 't'), bt_size(call, 'r'), bt_size(call, 'h'),
                           call->in[IN_WEIGHT]};
}

static size_t workspace(const bt_call *call)
{
    bt_lstm_shape shape = shape_of(call);
    return bt_lstm_workspace(&shape, call->node->op == &bt_op_lstm_backward, call->target);
}

static double flops(const bt_node *node)
{
    return 2.0 * BT_GATES * bt_node_volume(node, "btrhh");
}

static bt_gemm_args weight_gemm(const bt_call *call)
{
    const int64_t width = bt_size(call, 'h'), directions = bt_size(call, 'r');
    return (bt_gemm_args){
        .type = call->type,
        .out_type = BT_REAL_F32,
        .tf32 = call->tf32,
        .m = BT_GATES * width,
        .n = width,
        .k = bt_size(call, 'b') * bt_size(call, 't'),
        .a = {call->in[GEMM_D_INPUTS], directions * BT_GATES * width, false},
        .b = {call->in[GEMM_PREVIOUS], directions * width, false},
        .addend = call->in[BT_RESIDUAL(0)],
        .out = call->out[0],
        .out_stride = width,
    };
}

static bt_fault run_weight_gradient(const bt_call *call)
{
    bt_gemm_args args = weight_gemm(call);
    bt_fault fault = BT_LAUNCH(call, gemm, &args);
    if (fault || bt_size(call, 'r') == 1)
        return fault;
    const int64_t unit = (int64_t)bt_real_bytes(call->type);
    args.a.data = (const char *)args.a.data + args.m * unit;
    args.b.data = (const char *)args.b.data + args.n * unit;
    args.out = (float *)args.out + args.m * args.n;
    args.addend = args.addend ? (const float *)args.addend + args.m * args.n : NULL;
    return BT_LAUNCH(call, gemm, &args);
}

static size_t weight_gradient_workspace(const bt_call *call)
{
    bt_gemm_args args = weight_gemm(call);
    return bt_gemm_workspace(&args, call->target);
}

const bt_op bt_op_lstm_weight_gradient = {
    .name = "lstm_weight_gradient",
    .signature = "btr4h, btrh -> r4hh:f32",
    .accumulates = BT_BIT(0),
    .unsplit = "rh",
    .run = run_weight_gradient,
    .workspace = weight_gradient_workspace,
    .flops = flops,
};

static bt_fault run_backward(const bt_call *call)
{
    bt_lstm_backward_args args = {
        .shape = shape_of(call),
        .dy = call->in[BACKWARD_DY],
        .gates = call->in[BACKWARD_GATES],
        .cells = call->in[BACKWARD_CELLS],
        .d_inputs = call->out[0],
    };
    return BT_LAUNCH(call, lstm_backward, &args);
}

const bt_op bt_op_lstm_backward = {
    .name = "lstm_backward",
    .signature = "btrh, r4hh, btr4h, btrh:f32 -> btr4h",
    .unsplit = "trh",
    .run = run_backward,
    .workspace = workspace,
    .flops = flops,
};

static bt_fault run_forward(const bt_call *call)
{
    bt_lstm_args args = {
        .shape = shape_of(call),
        .inputs = call->in[IN_INPUTS],
        .y = call->out[OUT_Y],
        .gates = call->out[OUT_GATES],
        .previous = call->out[OUT_PREVIOUS],
        .cells = call->out[OUT_CELLS],
    };
    return BT_LAUNCH(call, lstm, &args);
}

static void gradient(bt_graph *g, const bt_node *node, const bt_value *d_out, bt_value *d_in)
{
    bt_node backward = {&bt_op_lstm_backward, .in = {d_out[OUT_Y], node->in[IN_WEIGHT],
                                                     node->out[OUT_GATES], node->out[OUT_CELLS]}};
    d_in[IN_INPUTS] = bt_emit(g, backward).out[0];
    bt_node of_weight = {&bt_op_lstm_weight_gradient,
                         .in = {d_in[IN_INPUTS], node->out[OUT_PREVIOUS]}};
    d_in[IN_WEIGHT] = bt_emit(g, of_weight).out[0];
}

const bt_op bt_op_lstm = {
    .name = "lstm",
    .signature = "btr4h, r4hh -> btrh, btr4h?, btrh:f32?, btrh?",
    .auxiliary = BT_BIT(OUT_GATES) | BT_BIT(OUT_CELLS) | BT_BIT(OUT_PREVIOUS),
    .unsplit = "trh",
    .gradient = gradient,
    .run = run_forward,
    .workspace = workspace,
    .flops = flops,
};

bt_value bt_lstm(bt_graph *g, bt_value inputs, bt_value weight)
{
    if (bt_shape_of(g, weight).dims[0].size > 2)
        return bt_graph_fail(g,
                             "bt_lstm takes a weight [1 or 2 directions, 4, width, width], not %s",
                             bt_type_text(bt_type_of(g, weight)).text);
    return bt_emit(g, (bt_node){&bt_op_lstm, .in = {inputs, weight}}).out[OUT_Y];
}
