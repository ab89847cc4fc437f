/* Operations and layers for series [batch, length, channels] and images [batch, rows, columns,
 * channels], in BT_F32 or BT_BF16, and the loss of a classifier. Channels come last. */
#ifndef BLUTRAIN_SIGNALS_H
#define BLUTRAIN_SIGNALS_H

#include "blutrain/nn.h"

/* How a window slides along one dim. A stride or dilation of 0 means 1. The padding is on both
 * sides. Each number is below 32768. */
typedef struct {
    int size, stride, padding, dilation;
} bt_slide;

/* A series uses the first alone. */
typedef struct {
    bt_slide along[2];
} bt_window;

/* With weight [outputs, size, channels] or [outputs, size, size, channels], and an fp32 bias
 * [outputs] or BT_NONE. The padding is zeros. */
bt_value bt_convolve(bt_graph *g, bt_value x, bt_value weight, bt_value bias, bt_window window);

/* The padding does not count, and may be at most half the window. The first among equal maxima
 * takes the gradient. */
bt_value bt_max_pool(bt_graph *g, bt_value x, bt_window window);
bt_value bt_average_pool(bt_graph *g, bt_value x, bt_window window);

/* Batch norm's weight (`gain`), bias and running statistics. All are fp32 [channels]. */
typedef struct {
    bt_value gain, bias;
    bt_value mean, variance;
} bt_batch_norm_state;

/* Norms each channel of x [batch, ..., channels] by the state's mean and variance. In `training`
 * it uses those of x instead, as one rank has it in one micro-batch, and gives that mean and
 * unbiased variance as the gradients of the state's, which may then be BT_NONE. */
bt_value bt_batch_norm(bt_graph *g, bt_value x, bt_batch_norm_state state, double epsilon,
                       bool training);

/* Runs an LSTM from a state of zeros, and gives every step's output, [batch, length, directions,
 * width]. `inputs` [batch, length, directions, 4, width] is what the series and the bias add to
 * the input, forget, candidate and output gates, and `weight` is [directions, 4, width, width].
 * A second direction runs from the end. */
bt_value bt_lstm(bt_graph *g, bt_value inputs, bt_value weight);

/* The fp32 loss of each row of logits [..., classes], times the weight of its BT_I32 target's
 * class. `weights` is fp32 [classes] or BT_NONE, and gets no gradient. A target that is no class,
 * such as -1, has no loss. */
bt_value bt_cross_entropy(bt_graph *g, bt_value logits, bt_value targets, bt_value weights);

/* The layers' initialisation has the variance of PyTorch's. */
bt_value bt_convolution_layer(bt_graph *g, const char *name, bt_value x, bt_dim outputs,
                              bt_window window);
bt_value bt_batch_norm_layer(bt_graph *g, const char *name, bt_value x, double epsilon);

/* An LSTM layer over [batch, length, ...]. `both_ways` makes it bidirectional. */
bt_value bt_lstm_layer(bt_graph *g, const char *name, bt_value x, int64_t width, bool both_ways);

#endif
