/* A depthwise causal convolution and its SiLU: a [b]atch of [t]okens with [C]hannels, and [k] taps.
 * Decoding keeps each sequence's last [w] inputs in one of [s] slots. */
#include "ops/decoding.h"

enum { IN_X, IN_WEIGHT, IN_POSITIONS };
enum { BACKWARD_DY = IN_POSITIONS + 1 };
enum { STEP_SLOTS = IN_POSITIONS + 1, STEP_STATES };
enum { OUT_Y, OUT_STATES };

static bt_causal_conv_args conv_args(const bt_call *call, void *y)
{
    return (bt_causal_conv_args){
        .type = call->type,
        .batch = bt_size(call, 'b'),
        .sequence = bt_size(call, 't'),
        .channels = bt_size(call, 'C'),
        .taps = bt_size(call, 'k'),
        .positions = call->in[IN_POSITIONS],
        .x = call->in[IN_X],
        .weight = call->in[IN_WEIGHT],
        .y = y,
    };
}

static bt_fault run_step(const bt_call *call)
{
    if (call->out[OUT_STATES] != call->in[STEP_STATES])
        return "the convolution state must be updated in place";
    bt_causal_conv_step_args args = {conv_args(call, call->out[OUT_Y]), call->in[STEP_SLOTS],
                                     call->out[OUT_STATES]};
    args.tokens.sequence *= args.tokens.batch;
    args.tokens.batch = 1;
    return BT_LAUNCH(call, causal_conv_step, &args);
}

const bt_op bt_op_causal_conv_step = {
    .name = "causal_conv_step",
    .signature = "btC, Ck:f32, bt:i32, bt:i32, swc -> btC, swc",
    .reuses = {[OUT_STATES] = BT_BIT(STEP_STATES)},
    .run = run_step,
};

static void decode(bt_graph *g, bt_node *node, bt_decode_inputs *inputs)
{
    const bt_dim kept = {BT_MAX(bt_node_extent(node, 'k') - 1, 1), BT_ROLE_NONE};
    const bt_dim channels = {bt_node_extent(node, 'C'), BT_ROLE_NONE};
    node->op = &bt_op_causal_conv_step;
    node->in[IN_POSITIONS] = inputs->positions;
    node->in[STEP_SLOTS] = inputs->slots;
    node->out[OUT_STATES] = bt_add_recurrent_state(
        g, inputs, (bt_type){node->shared_dtype, BT_DIMS(kept, channels)}, &node->in[STEP_STATES]);
}

/* Its outputs are in the order of the forward operands. */
static bt_causal_conv_backward_args backward_args(const bt_call *call)
{
    return (bt_causal_conv_backward_args){
        .forward = conv_args(call, NULL),
        .dy = call->in[BACKWARD_DY],
        .dx = call->out[IN_X],
        .d_weight = call->out[IN_WEIGHT],
        .d_weight_addend = call->in[BT_RESIDUAL(IN_WEIGHT)],
    };
}

static bt_fault run_backward(const bt_call *call)
{
    bt_causal_conv_backward_args args = backward_args(call);
    return BT_LAUNCH(call, causal_conv_backward, &args);
}

static size_t backward_workspace(const bt_call *call)
{
    bt_causal_conv_backward_args args = backward_args(call);
    return bt_causal_conv_backward_workspace(&args);
}

const bt_op bt_op_causal_conv_backward = {
    .name = "causal_conv_backward",
    .signature = "btC, Ck:f32, bt:i32?, btC -> btC, Ck:f32",
    .accumulates = BT_BIT(IN_WEIGHT),
    .unsplit = "tk",
    .run = run_backward,
    .workspace = backward_workspace,
};

static void gradient(bt_graph *g, const bt_node *node, const bt_value *d_out, bt_value *d_in)
{
    bt_node backward = *node;
    backward.op = &bt_op_causal_conv_backward;
    backward.in[BACKWARD_DY] = d_out[OUT_Y];
    backward = bt_emit(g, backward);
    d_in[IN_X] = backward.out[IN_X];
    d_in[IN_WEIGHT] = backward.out[IN_WEIGHT];
}

static bt_fault run_forward(const bt_call *call)
{
    bt_causal_conv_args args = conv_args(call, call->out[OUT_Y]);
    return BT_LAUNCH(call, causal_conv, &args);
}

const bt_op bt_op_causal_conv = {
    .name = "causal_conv",
    .signature = "btC, Ck:f32, bt:i32? -> btC",
    .cheap = true,
    .unsplit = "tk",
    .decode = decode,
    .gradient = gradient,
    .run = run_forward,
};

bt_value bt_causal_conv_silu(bt_graph *g, bt_value x, bt_value weight)
{
    const bt_shape shape = bt_shape_of(g, bt_required(g, weight, __func__));
    if (shape.rank < 2 || shape.dims[shape.rank - 1].size > BT_MAX_CONV_TAPS)
        return bt_graph_fail(g, "a causal convolution's weight is [channels..., up to %d], not %s",
                             BT_MAX_CONV_TAPS, bt_type_text(bt_type_of(g, weight)).text);
    bt_node node = {&bt_op_causal_conv,
                    .in = {x, bt_cast(g, weight, BT_F32), g->document_positions}};
    return bt_emit(g, node).out[OUT_Y];
}
