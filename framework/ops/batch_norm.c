/* Batch norm in training. The signature lets the batch be sharded, so each rank uses the statistics
 * of its own rows. They are output as gradients, which are already summed over micro-batches and
 * ranks. */
#include "blutrain/signals.h"
#include "ops/ops.h"

enum { IN_X, IN_WEIGHT, IN_BIAS, IN_MEAN, IN_VARIANCE };
enum { BACKWARD_DY = IN_BIAS };
enum { EPSILON };

static bt_batch_norm_args shared_args(const bt_call *call)
{
    return (bt_batch_norm_args){
        .type = call->type,
        .rows = bt_size(call, 'b') * bt_size(call, 'A'),
        .channels = bt_size(call, 'c'),
        .epsilon = (float)call->node->attributes[EPSILON].real,
        .x = call->in[IN_X],
        .weight = call->in[IN_WEIGHT],
    };
}

static size_t workspace(const bt_call *call)
{
    bt_batch_norm_args args = shared_args(call);
    return bt_batch_norm_workspace(&args);
}

/* Its outputs are in the order of the forward operands. */
static bt_fault run_backward(const bt_call *call)
{
    bt_batch_norm_backward_args args = {
        .forward = shared_args(call),
        .dy = call->in[BACKWARD_DY],
        .dx = call->out[IN_X],
        .d_weight = call->out[IN_WEIGHT],
        .d_bias = call->out[IN_BIAS],
        .mean = call->out[IN_MEAN],
        .variance = call->out[IN_VARIANCE],
    };
    return BT_LAUNCH(call, batch_norm_backward, &args);
}

const bt_op bt_op_batch_norm_backward = {
    .name = "batch_norm_backward",
    .signature = "bAc, c:f32, bAc -> bAc, c:f32, c:f32, c:f32?, c:f32?",
    .attributes = "epsilon:real",
    .unsplit = "Ac",
    .run = run_backward,
    .workspace = workspace,
};

static bt_fault run_forward(const bt_call *call)
{
    bt_batch_norm_args args = shared_args(call);
    args.bias = call->in[IN_BIAS];
    args.y = call->out[0];
    return BT_LAUNCH(call, batch_norm, &args);
}

static void gradient(bt_graph *g, const bt_node *node, const bt_value *d_out, bt_value *d_in)
{
    bt_node backward = {&bt_op_batch_norm_backward,
                        .in = {node->in[IN_X], node->in[IN_WEIGHT], d_out[0]},
                        .attributes = {node->attributes[EPSILON]}};
    backward = bt_emit(g, backward);
    for (int operand = IN_X; operand <= IN_VARIANCE; operand++)
        d_in[operand] = backward.out[operand];
}

const bt_op bt_op_batch_norm = {
    .name = "batch_norm",
    .signature = "bAc, c:f32, c:f32, c:f32?, c:f32? -> bAc",
    .attributes = "epsilon:real",
    .cheap = true,
    .unsplit = "Ac",
    .gradient = gradient,
    .run = run_forward,
    .workspace = workspace,
};

bt_value bt_batch_norm(bt_graph *g, bt_value x, bt_batch_norm_state state, double epsilon,
                       bool training)
{
    bt_node node = {&bt_op_batch_norm,
                    .in = {x, state.gain, state.bias, state.mean, state.variance},
                    .attributes = {{.real = epsilon}}};
    if (training)
        return bt_emit(g, node).out[0];
    bt_value variance = bt_detach(g, bt_required(g, state.variance, "bt_batch_norm"));
    bt_value factor = bt_multiply(g, bt_rsqrt(g, bt_plus(g, variance, epsilon)), state.gain);
    bt_value centred = bt_subtract(g, x, bt_detach(g, state.mean));
    return bt_cast(g, bt_add(g, bt_multiply(g, centred, factor), state.bias), bt_dtype_of(g, x));
}
