/* LayerNorm, which subtracts the mean, and RMSNorm, which does not. */
#include <stdio.h>

#include "ops/fusions.h"
#include "ops/quantize.h"

enum { IN_X, IN_WEIGHT, IN_BIAS };
enum { OUT_Y, OUT_MOMENTS, OUT_COPIES };
enum { OUT_DX_AMAX = IN_BIAS + 1 };
enum { BACKWARD_DY, BACKWARD_X, BACKWARD_WEIGHT, BACKWARD_MOMENTS };
enum { CENTRED, EPSILON };

/* Its outputs are in the order of the forward operands. */
static bt_norm_backward_args backward_args(const bt_call *call)
{
    return (bt_norm_backward_args){
        .type = call->type,
        .centred = call->node->attributes[CENTRED].integer,
        .rows = bt_size(call, 'A'),
        .width = bt_size(call, 'd'),
        .dy = call->in[BACKWARD_DY],
        .x = call->in[BACKWARD_X],
        .weight = call->in[BACKWARD_WEIGHT],
        .moments = call->in[BACKWARD_MOMENTS],
        .dx = call->out[IN_X],
        .d_weight = call->out[IN_WEIGHT],
        .d_bias = call->out[IN_BIAS],
        .dx_addend = call->in[BT_RESIDUAL(IN_X)],
        .d_weight_addend = call->in[BT_RESIDUAL(IN_WEIGHT)],
        .d_bias_addend = call->in[BT_RESIDUAL(IN_BIAS)],
        .maximum = call->out[OUT_DX_AMAX],
    };
}

static bt_fault run_backward(const bt_call *call)
{
    bt_norm_backward_args args = backward_args(call);
    return BT_LAUNCH(call, norm_backward, &args);
}

static size_t backward_workspace(const bt_call *call)
{
    bt_norm_backward_args args = backward_args(call);
    return bt_norm_backward_workspace(&args, call->target);
}

const bt_op bt_op_norm_backward = {
    .name = "norm_backward",
    .signature = "Ad, Ad, d:f32, A2:f32 -> Ad, d:f32, d:f32?",
    .attributes = "centred:integer",
    .accumulates = BT_BIT(IN_X) | BT_BIT(IN_WEIGHT) | BT_BIT(IN_BIAS),
    .reuses = {[IN_X] = BT_BIT(BACKWARD_DY)},
    .unsplit = "d",
    .run = run_backward,
    .workspace = backward_workspace,
};

static bt_fault run_forward(const bt_call *call)
{
    bt_norm_args args = {
        .type = call->type,
        .centred = call->node->attributes[CENTRED].integer,
        .rows = bt_size(call, 'A'),
        .width = bt_size(call, 'd'),
        .epsilon = (float)call->node->attributes[EPSILON].real,
        .x = call->in[IN_X],
        .weight = call->in[IN_WEIGHT],
        .bias = call->in[IN_BIAS],
        .y = call->out[OUT_Y],
        .moments = call->out[OUT_MOMENTS],
        .addend = call->in[BT_RESIDUAL(OUT_Y)],
    };
    if (!call->out[OUT_COPIES + BT_QUANTIZE_SCALE])
        return BT_LAUNCH(call, norm, &args);
    bt_norm_quantize_args both = {args, bt_quantize_args_of(args.type, args.rows, args.width,
                                                            args.y, call->out + OUT_COPIES)};
    return BT_LAUNCH(call, norm_quantize, &both);
}

static void gradient(bt_graph *g, const bt_node *node, const bt_value *d_out, bt_value *d_in)
{
    bt_node backward = {
        &bt_op_norm_backward,
        .in = {d_out[OUT_Y], node->in[IN_X], node->in[IN_WEIGHT], node->out[OUT_MOMENTS]},
        .attributes = {node->attributes[CENTRED]},
    };
    backward = bt_emit(g, backward);
    for (int operand = IN_X; operand <= IN_BIAS; operand++)
        d_in[operand] = backward.out[operand];
}

const bt_op bt_op_norm = {
    .name = "norm",
    .signature = "Ad, d:f32, d:f32? -> Ad, A2:f32",
    .attributes = "centred:integer epsilon:real",
    .accumulates = BT_BIT(OUT_Y),
    .auxiliary = BT_BIT(OUT_MOMENTS),
    .cheap = true,
    .unsplit = "d",
    .gradient = gradient,
    .run = run_forward,
};

bool bt_norm_take_quantize(bt_node *producer, const bt_node *reader)
{
    if (producer->op != &bt_op_norm || reader->op != &bt_op_quantize ||
        reader->in[0] != producer->out[OUT_Y] || reader->attributes[0].integer != 1 ||
        producer->in[BT_RESIDUAL(OUT_Y)])
        return false;
    bt_take_copies(producer, OUT_COPIES, reader,
                   "Ad, d:f32, d:f32? -> Ad, A2:f32, Ad:f8?, dA:f8?, :f32");
    return true;
}

bt_value bt_norm_backward_give_amax(bt_graph *g, bt_node *node)
{
    if (node->op != &bt_op_norm_backward)
        return BT_NONE;
    if (!node->out[OUT_DX_AMAX]) {
        snprintf(node->form.signature, sizeof node->form.signature, "%s, :f32?",
                 node->op->signature);
        node->out[OUT_DX_AMAX] = bt_value_create(g, (bt_type){BT_F32, BT_SCALAR});
    }
    return node->out[OUT_DX_AMAX];
}

bt_value bt_layer_norm(bt_graph *g, bt_value x, bt_value weight, bt_value bias, double epsilon)
{
    bt_node node = {&bt_op_norm, .in = {x, weight, bias},
                    .attributes = {{true}, {.real = epsilon}}};
    return bt_emit(g, node).out[OUT_Y];
}

bt_value bt_rms_norm(bt_graph *g, bt_value x, bt_value weight, double epsilon)
{
    bt_node node = {&bt_op_norm, .in = {x, weight}, .attributes = {{false}, {.real = epsilon}}};
    return bt_emit(g, node).out[OUT_Y];
}

bool bt_node_is_rms_norm(const bt_node *node, double *epsilon)
{
    *epsilon = node->attributes[EPSILON].real;
    return node->op == &bt_op_norm && !node->attributes[CENTRED].integer;
}
