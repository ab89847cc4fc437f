/* A model's parameters, with their gradients and optimizer state.
 *
 * Each kind of state is one flat tensor, and a parameter has the same range in all of them.
 * Parameters of one block and kind lie together in a bucket, which is reduced and updated as one
 * vector. The gaps that align them hold zeros, and stay so. */
#ifndef BT_TRAIN_WEIGHTS_H
#define BT_TRAIN_WEIGHTS_H

#include "runtime/executable.h"

typedef enum {
    BT_SLOT_MASTER,
    BT_SLOT_WORKING, /* the masters in bf16, in that precision only */
    BT_SLOT_GRADIENT,
    BT_SLOT_MEAN,
    BT_SLOT_SQUARE,
    BT_SLOT_COUNT,
} bt_slot;

typedef struct {
    bt_port port;
    bt_shape shape;
    int64_t first;
} bt_parameter;

typedef struct {
    int block;
    bt_port_kind kind;
    int64_t first, elements;
} bt_bucket;

typedef struct {
    BT_ARRAY(bt_parameter) parameters; /* in the order of their ranges */
    BT_ARRAY(bt_bucket) buckets;
    int64_t count, elements; /* without and with the gaps */
    bool has_slot[BT_SLOT_COUNT];
    bt_tensor slots[BT_SLOT_COUNT];
} bt_weights;

/* Lays out the graph's parameters in `weights`, which starts as {0}. It takes no device memory. */
bt_status bt_weights_lay_out(bt_weights *weights, const bt_graph *g, bool training, bt_error *err);
void bt_weights_release(bt_weights *weights);

size_t bt_weights_bytes(const bt_weights *weights);
bt_status bt_weights_allocate(bt_weights *weights, bt_device *device, bt_error *err);

bt_status bt_weights_initialise(const bt_weights *weights, uint64_t seed, bt_error *err);

/* Call after writing to the masters. */
bt_status bt_weights_refresh(const bt_weights *weights, bt_error *err);

bt_dtype bt_slot_dtype(bt_slot slot);
bt_tensor bt_parameter_view(const bt_weights *weights, const bt_parameter *parameter, bt_slot slot);

/* Binds the executable's parameter and gradient ports. */
bt_status bt_weights_bind(const bt_weights *weights, bt_executable *executable, bt_error *err);

#endif
