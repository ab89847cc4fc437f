/* Softmax and the losses, from primitives. */
#include "blutrain/nn.h"

/* The maximum cancels out, so it needs no gradient. */
static bt_value below_maximum(bt_graph *g, bt_value x, int dim)
{
    x = bt_cast(g, x, BT_F32);
    return bt_subtract(g, x, bt_detach(g, bt_max(g, x, dim, true)));
}

bt_value bt_softmax(bt_graph *g, bt_value x, int dim)
{
    bt_dtype dtype = bt_dtype_of(g, x);
    bt_value exponentials = bt_exp(g, below_maximum(g, x, dim));
    bt_value probabilities = bt_divide(g, exponentials, bt_sum(g, exponentials, dim, true));
    return dtype == BT_BF16 || dtype == BT_F16 ? bt_cast(g, probabilities, dtype) : probabilities;
}

bt_value bt_log_softmax(bt_graph *g, bt_value x, int dim)
{
    x = below_maximum(g, x, dim);
    return bt_subtract(g, x, bt_log_e(g, bt_sum(g, bt_exp(g, x), dim, true)));
}

static bt_value mean_of_all(bt_graph *g, bt_value x)
{
    bt_shape shape = bt_shape_of(g, x);
    double count = 1;
    for (int dim = 0; dim < shape.rank; dim++)
        count *= (double)shape.dims[dim].size;
    return bt_times(g, bt_sum_all(g, x), 1 / count);
}

static bt_value difference(bt_graph *g, bt_value predicted, bt_value target)
{
    return bt_subtract(g, bt_cast(g, predicted, BT_F32), target);
}

bt_value bt_squared_error(bt_graph *g, bt_value predicted, bt_value target)
{
    return mean_of_all(g, bt_power(g, difference(g, predicted, target), 2));
}

bt_value bt_absolute_error(bt_graph *g, bt_value predicted, bt_value target)
{
    return mean_of_all(g, bt_abs(g, difference(g, predicted, target)));
}

/* log(1 + e^x) - x p, in a form that cannot overflow. */
bt_value bt_binary_cross_entropy(bt_graph *g, bt_value logits, bt_value probabilities)
{
    bt_value x = bt_cast(g, logits, BT_F32);
    bt_value bend = bt_log_e(g, bt_plus(g, bt_exp(g, bt_times(g, bt_abs(g, x), -1)), 1));
    bt_value softplus = bt_add(g, bt_maximum(g, x, bt_constant(g, 0)), bend);
    return mean_of_all(g, bt_subtract(g, softplus, bt_multiply(g, x, probabilities)));
}

bt_value bt_mean_cross_entropy(bt_graph *g, bt_value logits, bt_value targets)
{
    bt_value total = bt_sum_all(g, bt_pick(g, bt_log_softmax(g, logits, -1), -1, targets));
    bt_value count = bt_sum_all(g, bt_less_equal(g, bt_constant(g, 0), targets));
    return bt_divide(g, bt_times(g, total, -1), bt_maximum(g, count, bt_constant(g, 1)));
}
