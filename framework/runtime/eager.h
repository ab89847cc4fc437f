/* What an eager graph keeps beside its nodes. */
#ifndef BT_RUNTIME_EAGER_H
#define BT_RUNTIME_EAGER_H

#include "blutrain/eager.h"
#include "graph/graph.h"
#include "tensor/tensor.h"

/* The memory of a parameter or optimizer state, which outlives a reset. */
typedef struct {
    bt_name name;
    bt_tensor tensor;
    int64_t assignments;
} bt_stored;

typedef struct {
    struct bt_observer observer; /* first, so that the graph's pointer to it leads here */
    bt_device *device;
    uint64_t seed, resets;
    bool differentiated;
    BT_ARRAY(bt_stored) stored;
    BT_ARRAY(void *) addresses; /* by value */
    BT_ARRAY(void *) owned;     /* until the reset */
} bt_eager;

/* NULL, after failing the graph, if it has failed already or is not eager. */
bt_eager *bt_eager_of(bt_graph *g, const char *caller);

bt_stored *bt_eager_find(const bt_eager *eager, const char *name); /* or NULL */

#endif
