#include "blutrain/signals.h"

#include <math.h>

static bt_dim plain(int64_t size)
{
    return (bt_dim){size, BT_ROLE_NONE};
}

static double init_std_for(int64_t inputs)
{
    return 1 / sqrt(3.0 * (double)inputs);
}

/* A weight with the dims `features`, followed by those of `inputs` from `first` on. */
static bt_value matrix(bt_graph *g, bt_shape features, bt_shape inputs, int first, int64_t fan)
{
    for (int dim = first; dim < inputs.rank && features.rank < BT_MAX_RANK; dim++)
        features.dims[features.rank++] = inputs.dims[dim];
    return bt_weight(g, "weight", features, init_std_for(fan));
}

bt_value bt_convolution_layer(bt_graph *g, const char *name, bt_value x, bt_dim outputs,
                              bt_window window)
{
    bt_shape patch = bt_shape_of(g, x);
    if (patch.rank != 3 && patch.rank != 4)
        return bt_convolve(g, x, BT_NONE, BT_NONE, window); /* which says what is wrong */
    int64_t inputs = patch.dims[patch.rank - 1].size;
    for (int axis = 0; axis < patch.rank - 2; axis++) {
        patch.dims[1 + axis] = plain(window.along[axis].size);
        inputs *= window.along[axis].size;
    }
    bt_scope_begin(g, name);
    bt_value weight = matrix(g, BT_DIMS(outputs), patch, 1, inputs);
    bt_value bias = bt_coefficients(g, "bias", BT_DIMS(outputs), 0);
    bt_value y = bt_convolve(g, x, weight, bias, window);
    bt_scope_end(g);
    return y;
}

bt_value bt_batch_norm_layer(bt_graph *g, const char *name, bt_value x, double epsilon)
{
    const bt_shape shape = bt_shape_of(g, x);
    const bt_shape channels = shape.rank ? BT_DIMS(shape.dims[shape.rank - 1]) : BT_SCALAR;
    bt_batch_norm_state state;
    bt_scope_begin(g, name);
    state.gain = bt_coefficients(g, "gain", channels, 1);
    state.bias = bt_coefficients(g, "bias", channels, 0);
    state.mean = bt_running_average(g, "mean", channels, 0);
    state.variance = bt_running_average(g, "variance", channels, 1);
    bt_value y = bt_batch_norm(g, x, state, epsilon, bt_is_training(g));
    bt_scope_end(g);
    return y;
}

bt_value bt_lstm_layer(bt_graph *g, const char *name, bt_value x, int64_t width, bool both_ways)
{
    const bt_shape series = bt_shape_of(g, x);
    const bt_shape gates = BT_DIMS(plain(1 + both_ways), plain(4), plain(width));
    if (series.rank < 3)
        return bt_graph_fail(g, "the LSTM %s takes [batch, length, ...], not %d dims", name,
                             series.rank);
    bt_scope_begin(g, name);
    bt_scope_begin(g, "input");
    bt_value weight = matrix(g, gates, series, 2, width);
    bt_value bias = bt_coefficients(g, "bias", gates, 0);
    bt_value inputs = bt_affine(g, x, weight, bias, series.rank - 2);
    bt_scope_end(g);
    bt_scope_begin(g, "recurrent");
    bt_value y = bt_lstm(g, inputs, matrix(g, gates, gates, 2, width));
    bt_scope_end(g);
    bt_scope_end(g);
    return y;
}
