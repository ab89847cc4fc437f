/* Layers: operations together with their parameters, in a scope called `name`. */
#ifndef BLUTRAIN_NN_H
#define BLUTRAIN_NN_H

#include <stdbool.h>

#include "blutrain/ops.h"

typedef struct {
    double deviation; /* of the first weights */
    bool bias;
} bt_linear_options;

/* Maps the dims of x that follow its batch and seq dims to `features`. */
bt_value bt_linear(bt_graph *g, const char *name, bt_value x, bt_shape features,
                   bt_linear_options options);

/* The weight of an embedding or of an output head, to be shared or not. */
bt_value bt_table(bt_graph *g, const char *name, bt_dim entries, bt_dim hidden_size,
                  double init_std);

bt_value bt_layer_norm_layer(bt_graph *g, const char *name, bt_value x, double epsilon, bool bias);
bt_value bt_rms_norm_layer(bt_graph *g, const char *name, bt_value x, double epsilon);

/* A linear layer and its activation; SwiGLU gets its gate from the same product. */
bt_value bt_activated_linear(bt_graph *g, const char *name, bt_value x, bt_dim features,
                             bt_activation activation, bt_linear_options options);

/* These have no parameters. They compute in fp32, and each loss is the mean over all elements. */
bt_value bt_softmax(bt_graph *g, bt_value x, int dim);
bt_value bt_log_softmax(bt_graph *g, bt_value x, int dim); /* fp32 */
bt_value bt_squared_error(bt_graph *g, bt_value predicted, bt_value target);
bt_value bt_absolute_error(bt_graph *g, bt_value predicted, bt_value target);
bt_value bt_binary_cross_entropy(bt_graph *g, bt_value logits, bt_value probabilities);

/* Of logits [..., classes] and integer targets [...]. Negative targets do not count. */
bt_value bt_mean_cross_entropy(bt_graph *g, bt_value logits, bt_value targets);

#endif
