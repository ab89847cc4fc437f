/* GELU and ReLU, and the gated SwiGLU and GeGLU, which differ from them only in shape. */
#include "ops/ops.h"

bt_activate bt_activate_of(bt_activation activation)
{
    static const bt_activate functions[] = {
        [BT_GELU_TANH] = BT_ACTIVATE_GELU_TANH,
        [BT_GELU] = BT_ACTIVATE_GELU_ERF,
        [BT_RELU] = BT_ACTIVATE_RELU,
        [BT_SWIGLU] = BT_ACTIVATE_SWIGLU,
        [BT_GEGLU_TANH] = BT_ACTIVATE_GEGLU_TANH,
        [BT_GEGLU] = BT_ACTIVATE_GEGLU_ERF,
    };
    return functions[activation];
}

/* Each ungated activation is x times a gate between 0 and 1. */
typedef struct {
    bt_step_id gate, slope;
} gating;

static gating gating_of(bt_formula *f, const bt_node *node, bt_step_id x)
{
    const double root_2_over_pi = M_2_SQRTPI * M_SQRT1_2, cubic = 0.044715;
    bt_step_id zero = bt_formula_number(f, 0), square = BT_APPLY(f, MULTIPLY, x, x);
    if (node->attributes[0].integer == BT_ACTIVATE_RELU)
        return (gating){BT_APPLY(f, LESS, zero, x), zero};
    if (node->attributes[0].integer == BT_ACTIVATE_GELU_ERF) {
        bt_step_id erf = BT_APPLY(f, ERF, bt_formula_times(f, x, M_SQRT1_2));
        bt_step_id bell = BT_APPLY(f, EXP, bt_formula_times(f, square, -0.5));
        bt_step_id gate = bt_formula_plus(f, bt_formula_times(f, erf, 0.5), 0.5);
        return (gating){gate, bt_formula_times(f, bell, root_2_over_pi / 2)};
    }
    /* (1 + tanh(u)) / 2 is sigmoid(2u). */
    const double a = 2 * root_2_over_pi, b = a * cubic;
    bt_step_id ratio = bt_formula_plus(f, bt_formula_times(f, square, b), a);
    bt_step_id gate = BT_APPLY(f, SIGMOID, BT_APPLY(f, MULTIPLY, x, ratio));
    bt_step_id rise = bt_formula_plus(f, bt_formula_times(f, square, 3 * b), a);
    bt_step_id bump = BT_APPLY(f, SUBTRACT, gate, BT_APPLY(f, MULTIPLY, gate, gate));
    return (gating){gate, BT_APPLY(f, MULTIPLY, bump, rise)};
}

static bt_step_id forward_formula(bt_formula *f, const bt_node *node, const bt_step_id *in)
{
    return BT_APPLY(f, MULTIPLY, in[0], gating_of(f, node, in[0]).gate);
}

static bt_step_id backward_formula(bt_formula *f, const bt_node *node, const bt_step_id *in)
{
    gating y = gating_of(f, node, in[1]);
    return BT_APPLY(f, MULTIPLY, in[0],
                    BT_APPLY(f, ADD, y.gate, BT_APPLY(f, MULTIPLY, in[1], y.slope)));
}

static bt_fault run_backward(const bt_call *call)
{
    bt_activation_backward_args args = {
        .type = call->type,
        .function = (bt_activate)call->node->attributes[0].integer,
        .count = bt_size(call, 'A'),
        .dy = call->in[0],
        .x = call->in[1],
        .dx = call->out[0],
    };
    return BT_LAUNCH(call, activation_backward, &args);
}

const bt_op bt_op_activation_backward = {
    .name = "activation_backward",
    .signature = "A, A -> A",
    .attributes = "function:integer",
    .reuses = {BT_BIT(0) | BT_BIT(1)},
    .formula = backward_formula,
    .run = run_backward,
};

const bt_op bt_op_gated_backward = {
    .name = "gated_backward",
    .signature = "A, A2 -> A2",
    .attributes = "function:integer",
    .reuses = {BT_BIT(1)},
    .run = run_backward,
};

static bt_fault run_forward(const bt_call *call)
{
    bt_activation_args args = {
        .type = call->type,
        .function = (bt_activate)call->node->attributes[0].integer,
        .count = bt_size(call, 'A'),
        .x = call->in[0],
        .y = call->out[0],
    };
    return BT_LAUNCH(call, activation, &args);
}

static void gradient(bt_graph *g, const bt_node *node, const bt_value *d_out, bt_value *d_in)
{
    const bt_op *op = node->op == &bt_op_gated ? &bt_op_gated_backward : &bt_op_activation_backward;
    bt_node backward = {op, .in = {d_out[0], node->in[0]}, .attributes = {node->attributes[0]}};
    d_in[0] = bt_emit(g, backward).out[0];
}

const bt_op bt_op_activation = {
    .name = "activation",
    .signature = "A -> A",
    .attributes = "function:integer",
    .reuses = {BT_BIT(0)},
    .formula = forward_formula,
    .cheap = true,
    .gradient = gradient,
    .run = run_forward,
};

const bt_op bt_op_gated = {
    .name = "gated",
    .signature = "A2 -> A",
    .attributes = "function:integer",
    .cheap = true,
    .gradient = gradient,
    .run = run_forward,
};

bt_value bt_nonlinearity(bt_graph *g, bt_value x, bt_activation activation)
{
    if (activation > BT_GEGLU)
        return bt_graph_fail(g, "%d is not a bt_activation", (int)activation);
    const bt_op *op = activation >= BT_SWIGLU ? &bt_op_gated : &bt_op_activation;
    return bt_emit(g, (bt_node){op, .in = {x}, .attributes = {{bt_activate_of(activation)}}})
        .out[0];
}
