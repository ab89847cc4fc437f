/* The element-wise functions, and their derivatives. */
#include "ops/primitive.h"

#define UNARY(name, function)                                                                      \
    bt_value name(bt_graph *g, bt_value x)                                                         \
    {                                                                                              \
        return bt_map(g, BT_FUNCTION_##function, bt_required(g, x, #name), BT_NONE, BT_NONE, 0);   \
    }
#define BINARY(name, function)                                                                     \
    bt_value name(bt_graph *g, bt_value a, bt_value b)                                             \
    {                                                                                              \
        bt_required(g, a, #name);                                                                  \
        return bt_map(g, BT_FUNCTION_##function, a, bt_required(g, b, #name), BT_NONE, 0);         \
    }
#define WITH_NUMBER(name, function)                                                                \
    bt_value name(bt_graph *g, bt_value x, double number)                                          \
    {                                                                                              \
        return bt_map(g, BT_FUNCTION_##function, bt_required(g, x, #name), BT_NONE, BT_NONE,       \
                      number);                                                                     \
    }

UNARY(bt_abs, ABS)
UNARY(bt_cos, COS)
UNARY(bt_erf, ERF)
UNARY(bt_exp, EXP)
UNARY(bt_floor, FLOOR)
UNARY(bt_log_e, LOG)
UNARY(bt_rsqrt, RSQRT)
UNARY(bt_sigmoid, SIGMOID)
UNARY(bt_sign, SIGN)
UNARY(bt_sin, SIN)
UNARY(bt_sqrt, SQRT)
UNARY(bt_tanh, TANH)
BINARY(bt_divide, DIVIDE)
BINARY(bt_equal, EQUAL)
BINARY(bt_less, LESS)
BINARY(bt_less_equal, LESS_EQUAL)
BINARY(bt_maximum, MAXIMUM)
BINARY(bt_minimum, MINIMUM)
BINARY(bt_multiply, MULTIPLY)
BINARY(bt_subtract, SUBTRACT)
WITH_NUMBER(bt_plus, ADD)
WITH_NUMBER(bt_times, MULTIPLY)

bt_value bt_power(bt_graph *g, bt_value x, double exponent)
{
    if (exponent == 1 || exponent == 2 || exponent == 3)
        return exponent == 1 ? x : bt_multiply(g, bt_power(g, x, exponent - 1), x);
    return bt_map(g, BT_FUNCTION_POWER, x, BT_NONE, BT_NONE, exponent);
}

bt_value bt_select(bt_graph *g, bt_value condition, bt_value a, bt_value b)
{
    bt_required(g, a, __func__);
    return bt_map(g, BT_FUNCTION_SELECT, condition, a, bt_required(g, b, __func__), 0);
}

bt_value bt_detach(bt_graph *g, bt_value x)
{
    bt_value copy = bt_map(g, BT_FUNCTION_COPY, x, BT_NONE, BT_NONE, 0);
    if (copy)
        g->nodes.items[g->nodes.count - 1].attributes[BT_MAP_DETACHED].integer = true;
    return copy;
}

static bt_value one_minus(bt_graph *g, bt_value x)
{
    return bt_plus(g, bt_times(g, x, -1), 1);
}

/* 1 where a is the greater, and a half where they are equal. */
static bt_value share_of_maximum(bt_graph *g, bt_value a, bt_value b)
{
    return bt_times(g, bt_plus(g, bt_sign(g, bt_subtract(g, a, b)), 1), 0.5);
}

/* The derivative of the result y by one operand, or BT_NONE where it is zero. */
static bt_value derivative(bt_graph *g, const bt_node *node, int operand)
{
    bt_value x = node->in[operand], other = node->in[!operand], y = node->out[0];
    double number = node->attributes[BT_MAP_NUMBER].real;
    switch ((bt_function)node->attributes[BT_MAP_FUNCTION].integer) {
    case BT_FUNCTION_MULTIPLY:
        return other;
    case BT_FUNCTION_DIVIDE:
        return operand == 0 ? bt_divide(g, bt_constant(g, 1), other)
                            : bt_times(g, bt_divide(g, y, x), -1);
    case BT_FUNCTION_MAXIMUM:
        return share_of_maximum(g, x, other);
    case BT_FUNCTION_MINIMUM:
        return share_of_maximum(g, other, x);
    case BT_FUNCTION_SELECT:
        if (operand == 0)
            return BT_NONE;
        x = bt_map(g, BT_FUNCTION_EQUAL, node->in[0], BT_NONE, BT_NONE, 0);
        return operand == 1 ? bt_map(g, BT_FUNCTION_EQUAL, x, BT_NONE, BT_NONE, 0) : x;
    case BT_FUNCTION_POWER:
        return number == 0 ? BT_NONE : bt_times(g, bt_power(g, x, number - 1), number);
    case BT_FUNCTION_ABS:
        return bt_sign(g, x);
    case BT_FUNCTION_EXP:
        return y;
    case BT_FUNCTION_LOG:
        return bt_divide(g, bt_constant(g, 1), x);
    case BT_FUNCTION_SQRT:
        return bt_divide(g, bt_constant(g, 0.5), y);
    case BT_FUNCTION_RSQRT:
        return bt_times(g, bt_power(g, y, 3), -0.5);
    case BT_FUNCTION_TANH:
        return one_minus(g, bt_power(g, y, 2));
    case BT_FUNCTION_SIGMOID:
        return bt_multiply(g, y, one_minus(g, y));
    case BT_FUNCTION_ERF:
        return bt_times(g, bt_exp(g, bt_times(g, bt_power(g, x, 2), -1)), M_2_SQRTPI);
    case BT_FUNCTION_SIN:
        return bt_cos(g, x);
    case BT_FUNCTION_COS:
        return bt_times(g, bt_sin(g, x), -1);
    default:
        return BT_NONE;
    }
}

/* An operand's gradient in the result's shape, before broadcasting is undone. dy only ever gets
 * multiplied, so it may be a partial sum. */
static bt_value unreduced_gradient(bt_graph *g, const bt_node *node, int operand, bt_value dy)
{
    bt_function function = (bt_function)node->attributes[BT_MAP_FUNCTION].integer;
    if (function <= BT_FUNCTION_SUBTRACT)
        return function == BT_FUNCTION_SUBTRACT && operand == 1 ? bt_times(g, dy, -1) : dy;
    if (function == BT_FUNCTION_MULTIPLY && !node->in[1])
        return bt_times(g, dy, node->attributes[BT_MAP_NUMBER].real);
    bt_value factor = derivative(g, node, operand);
    return factor ? bt_multiply(g, dy, factor) : BT_NONE;
}

void bt_map_gradient(bt_graph *g, const bt_node *node, const bt_value *d_out, bt_value *d_in)
{
    bt_term result = bt_signature_term(node, BT_RESIDUAL(0));
    for (int i = 0; i < BT_MAP_OPERANDS && !node->attributes[BT_MAP_DETACHED].integer; i++) {
        bt_term term = bt_signature_term(node, i);
        bt_value gradient = node->in[i] && bt_dtype_is_real(term.dtype)
                                ? unreduced_gradient(g, node, i, d_out[0])
                                : BT_NONE;
        if (gradient)
            d_in[i] =
                bt_sum_to(g, gradient, result.letters, term.letters, bt_shape_of(g, node->in[i]));
    }
}
