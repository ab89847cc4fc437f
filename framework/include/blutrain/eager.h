/* Eager mode: a graph on one device whose every builder call runs at once.
 *
 * Values last until bt_eager_reset, which ends a step. Parameters last until the graph is closed:
 * asked for again by name after a reset, they have their latest numbers. They are all fp32. A graph
 * belongs to one thread at a time. */
#ifndef BLUTRAIN_EAGER_H
#define BLUTRAIN_EAGER_H

#include <stddef.h>

#include "blutrain/error.h"
#include "blutrain/optim.h"

/* `device` is "cpu", "cuda" or "cuda:N". The seed decides the initialisation and dropout. On
 * success the caller owns *out. */
bt_status bt_eager_open(const char *device, uint64_t seed, bt_graph **out, bt_error *err);
void bt_eager_close(bt_graph *g); /* accepts NULL */

/* Frees every value, and gives the parameters what was assigned to them. If a call has failed since
 * the last reset, it returns that error instead of assigning, and the graph can be used again. */
bt_status bt_eager_reset(bt_graph *g, bt_error *err);

/* A copy of the host's elements, which are dense and of that dtype. */
bt_value bt_data(bt_graph *g, bt_dtype dtype, bt_shape shape, const void *host);

/* A parameter initialised from the host's numbers, which are read only the first time. */
bt_value bt_variable(bt_graph *g, const char *name, bt_shape shape, const float *first);

/* Lets bt_dropout work on a batch of that many samples, until the reset. */
void bt_enable_dropout(bt_graph *g, int64_t samples);

/* Waits for the value, and copies its `bytes` bytes. It reports the first failure of any call. */
bt_status bt_read(bt_graph *g, bt_value value, void *host, size_t bytes, bt_error *err);

/* Computes the gradients of a real scalar for every parameter in use. Call it once a step. */
void bt_backward(bt_graph *g, bt_value loss);

typedef struct {
    const char *name; /* valid until the next call on the graph */
    bt_value value;
    bt_value gradient; /* BT_NONE before bt_backward */
} bt_parameter_info;

/* The parameters in use, in the order of their first use. Past the last, all is NULL or BT_NONE. */
bt_parameter_info bt_parameter_at(const bt_graph *g, size_t index);
bt_value bt_gradient_of(bt_graph *g, bt_value parameter);

/* The parameter takes that value at the reset. */
void bt_assign(bt_graph *g, bt_value parameter, bt_value value);

/* Assigns each parameter its AdamW update, after bt_backward. Weight decay skips
 * bt_coefficients. */
void bt_assign_adamw(bt_graph *g, double lr, bt_adamw_settings settings);

#endif
