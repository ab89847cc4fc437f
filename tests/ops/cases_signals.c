/* The cases of convolution, pooling, batch norm and the LSTM. */
#include "blutrain/signals.h"
#include "tests/ops/case_builders.h"

/* rows, columns or 0 for a series, channels, size, stride, padding, dilation */
static bt_value image(bt_graph *g, const int64_t *n, bt_window *window)
{
    *window = (bt_window){{{(int)n[3], (int)n[4], (int)n[5], (int)n[6]}, {2, .padding = 1}}};
    return operand(g, "x",
                   n[1] ? BT_DIMS(batch(3), dim(n[0]), dim(n[1]), dim(n[2]))
                        : BT_DIMS(batch(3), dim(n[0]), dim(n[2])));
}

static bt_value convolution(bt_graph *g, const int64_t *n)
{
    bt_window window;
    bt_value x = image(g, n, &window);
    return bt_convolution_layer(g, "layer", x, dim(11), window);
}

/* Finite differences need maxima that no small step changes. */
static bt_value pooling(bt_graph *g, const int64_t *n)
{
    bt_window window;
    bt_value x = image(g, n, &window);
    bt_value offsets = data(g, "offsets", (bt_type){BT_F32, bt_shape_of(g, x)}, 0, 1);
    bt_value gain = bt_coefficients(g, "gain", BT_DIMS(dim(n[2])), 2);
    bt_value maxima = bt_max_pool(g, bt_multiply(g, offsets, gain), window);
    return bt_add(g, maxima, bt_average_pool(g, x, window));
}

/* rows, length, channels, training */
static bt_value batch_norm(bt_graph *g, const int64_t *n)
{
    const bt_shape channels = BT_DIMS(dim(n[2]));
    bt_batch_norm_state state = {.gain = bt_coefficients(g, "gain", channels, 1)};
    state.bias = bt_coefficients(g, "bias", channels, 0);
    state.mean = data(g, "mean", (bt_type){BT_F32, channels}, 0, 1);
    state.variance = data(g, "variance", (bt_type){BT_F32, channels}, 4, 1);
    bt_value x = operand(g, "x", BT_DIMS(batch(n[0]), dim(n[1]), dim(n[2])));
    return bt_batch_norm(g, x, state, 1e-5, n[3]);
}

/* rows, length, width, both ways */
static bt_value lstm(bt_graph *g, const int64_t *n)
{
    bt_value x = operand(g, "x", BT_DIMS(batch(n[0]), dim(n[1]), dim(n[2] + 3)));
    return bt_lstm_layer(g, "layer", x, n[2], n[3]);
}

static const op_case cases[] = {
    SMALL(convolution, 23, 0, 1, 9, 1, 4), SMALL(convolution, 17, 0, 19, 3, 2, 3, 2),
    SMALL(convolution, 9, 7, 35, 3, 2, 1), SMALL(pooling, 23, 0, 67, 5, 5, 1),
    SMALL(pooling, 11, 6, 19, 3, 2, 1, 2), SMALL(batch_norm, 5, 1, 3, true),
    SMALL(batch_norm, 37, 9, 67, true),    SMALL(batch_norm, 7, 3, 19, false),
    LARGE(batch_norm, 300, 99, 64, true),  SMALL(lstm, 1, 1, 1, false),
    SMALL(lstm, 5, 7, 19, true),           SMALL(lstm, 9, 12, 64, true),
    SMALL(lstm, 3, 4, 70, false),          SMALL(lstm, 6, 5, 101, true),
    LARGE(lstm, 601, 25, 64, true),        LARGE(lstm, 130, 9, 256, true),
};

const op_case_list signals_cases = {cases, BT_COUNT(cases)};
