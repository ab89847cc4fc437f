/* Building a graph. A model is traced once, for one device, with no backward pass.
 *
 * A call that fails records the first error on the graph and returns BT_NONE, and later calls do
 * nothing; whoever compiles the graph gets that error. So a model checks nothing. */
#ifndef BLUTRAIN_GRAPH_H
#define BLUTRAIN_GRAPH_H

#include <stdbool.h>
#include <stdint.h>

#include "blutrain/tensor.h"

typedef struct bt_graph bt_graph;

/* A tensor in a graph. It never changes once made. */
typedef uint32_t bt_value;
enum { BT_NONE = 0 };

bt_shape bt_shape_of(const bt_graph *g, bt_value value);
bt_dtype bt_dtype_of(const bt_graph *g, bt_value value);

/* Records an error of the caller's own. Returns BT_NONE. */
bt_value bt_graph_fail(bt_graph *g, const char *format, ...) __attribute__((format(printf, 2, 3)));

/* Parameters are named by the scopes around them, as in "layer.3.attention.qkv.weight". Their
 * initialisation depends on the job's seed and that name alone. */

/* A weight matrix or an embedding: initialised from N(0, init_std^2), subject to weight decay, and
 * read in the job's precision. */
bt_value bt_weight(bt_graph *g, const char *name, bt_shape shape, double init_std);

/* A bias or norm weight: initialised to `value`, without weight decay by default, and read in
 * fp32. The second form is initialised from N(mean, init_std^2). */
bt_value bt_coefficients(bt_graph *g, const char *name, bt_shape shape, double value);
bt_value bt_random_coefficients(bt_graph *g, const char *name, bt_shape shape, double mean,
                                double init_std);

/* A running statistic in fp32, such as batch norm's, which is initialised to `value` and saved with
 * the parameters. With a momentum of 0.1, each step moves it towards what ops give as its gradient,
 * averaged over the micro-batches. */
bt_value bt_running_average(bt_graph *g, const char *name, bt_shape shape, double value);

/* False during validation and inference. */
bool bt_is_training(const bt_graph *g);

void bt_scope_begin(bt_graph *g, const char *name);

/* A scope named "NAME.INDEX", such as a transformer block. It is the unit of activation
 * checkpointing, of pipeline stages and of ZeRO 3's all-gathers. */
void bt_block_begin(bt_graph *g, const char *name, int index);

/* Ends the innermost scope or block. */
void bt_scope_end(bt_graph *g);

#endif
