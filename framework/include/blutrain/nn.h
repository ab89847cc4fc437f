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
bt_value bt_table(bt_graph *g, const char *name, bt_dim entries, bt_dim width, double deviation);

bt_value bt_layer_norm_layer(bt_graph *g, const char *name, bt_value x, double epsilon, bool bias);
bt_value bt_rms_norm_layer(bt_graph *g, const char *name, bt_value x, double epsilon);

/* A linear layer and its activation; SwiGLU gets its gate from the same product. */
bt_value bt_activated_linear(bt_graph *g, const char *name, bt_value x, bt_dim features,
                             bt_activation activation, bt_linear_options options);

#endif
