/* A classifier of a table's rows. It reads a row's features as a series of one channel: a
 * convolution, max pooling and batch norm shorten that, and LSTMs go over it in both directions. */
#include <math.h>

#include "blutrain/model.h"
#include "blutrain/signals.h"

static bt_value convolve(bt_graph *g, const bt_classifier_config *c, bt_value features)
{
    const bt_shape rows = bt_shape_of(g, features);
    const bt_window kernel = {{{c->kernel, .padding = c->kernel / 2}}};
    bt_value x = bt_reshape(g, features, BT_DIMS(rows.dims[0], rows.dims[1], {1, BT_ROLE_NONE}));
    x = bt_convolution_layer(g, "convolution", x, c->channels, kernel);
    x = bt_nonlinearity(g, x, c->activation);

    /* With this padding, no feature falls off the end. */
    const int missing =
        c->pool - 1 - (int)((bt_shape_of(g, x).dims[1].size + c->pool - 1) % c->pool);
    x = bt_max_pool(g, x, (bt_window){{{c->pool, c->pool, .padding = (missing + 1) / 2}}});
    return bt_batch_norm_layer(g, "norm", x, c->norm_epsilon);
}

bt_value bt_cnn_bilstm(bt_graph *g, const bt_classifier_config *c, bt_value features)
{
    bt_value x = convolve(g, c, features);
    for (int layer = 0; layer < c->layers; layer++) {
        bt_block_begin(g, "layer", layer);
        x = bt_lstm_layer(g, "lstm", x, c->hidden, true);
        x = bt_dropout(g, "dropout", x, c->dropout);
        bt_scope_end(g);
    }
    /* A place in the series stands for certain columns, so the head sees every one. */
    const double inputs = 2.0 * (double)c->hidden * (double)bt_shape_of(g, x).dims[1].size;
    return bt_linear(g, "head", x, BT_DIMS(c->classes),
                     (bt_linear_options){1 / sqrt(3 * inputs), true});
}
