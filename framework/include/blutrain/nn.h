/* Layers: operations together with their parameters, in a scope called `name`. */
#ifndef BLUTRAIN_NN_H
#define BLUTRAIN_NN_H

#include <stdbool.h>

#include "blutrain/ops.h"

typedef struct {
    double deviation; /* the init std of the weight */
    bool bias;
} bt_linear_options;

/* A linear layer: maps the dims of x that follow its batch and seq dims to `features`. */
bt_value bt_linear(bt_graph *g, const char *name, bt_value x, bt_shape features,
                   bt_linear_options options);

/* The weight of an embedding or of an LM head. Use one for both to tie them. */
bt_value bt_table(bt_graph *g, const char *name, bt_dim entries, bt_dim hidden_size,
                  double init_std);

bt_value bt_layer_norm_layer(bt_graph *g, const char *name, bt_value x, double epsilon, bool bias);
bt_value bt_rms_norm_layer(bt_graph *g, const char *name, bt_value x, double epsilon);

/* A linear layer and its activation. A gated one, such as SwiGLU, gets its gate and up projections
 * from one GEMM. */
bt_value bt_activated_linear(bt_graph *g, const char *name, bt_value x, bt_dim features,
                             bt_activation activation, bt_linear_options options);

/* Softmax and losses, which have no parameters. They compute in fp32, and each loss is the mean
 * over all elements. */
bt_value bt_softmax(bt_graph *g, bt_value x, int dim);
bt_value bt_log_softmax(bt_graph *g, bt_value x, int dim); /* fp32 */
bt_value bt_squared_error(bt_graph *g, bt_value predicted, bt_value target);
bt_value bt_absolute_error(bt_graph *g, bt_value predicted, bt_value target);
bt_value bt_binary_cross_entropy(bt_graph *g, bt_value logits, bt_value probabilities);

/* The mean cross-entropy of logits [..., classes] and integer labels [...]. Negative labels are
 * masked. */
bt_value bt_mean_cross_entropy(bt_graph *g, bt_value logits, bt_value targets);

#endif
