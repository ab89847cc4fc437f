/* What a decoder's programs share on the device, by the name of its port. */
#ifndef BT_INFER_DEVICE_STATE_H
#define BT_INFER_DEVICE_STATE_H

#include "io/checkpoint/checkpoint.h"

typedef struct {
    bt_name name;
    void *data;
} bt_device_tensor;

/* Start it with the device, which is borrowed. */
typedef struct {
    bt_device *device;
    BT_ARRAY(bt_device_tensor) all;
    size_t parameter_bytes;
} bt_device_state;

void bt_device_state_release(bt_device_state *residents);

/* Reads the graph's parameters, each straight into the type that the graph wants. */
bt_status bt_device_state_load(bt_device_state *residents, const bt_graph *g,
                               const bt_checkpoint *checkpoint, bt_error *err);

/* The memory of a port, which is allocated if the name is new. */
bt_status bt_device_state_find(bt_device_state *residents, const bt_graph *g, const bt_graph_io *io,
                               void **data, bt_error *err);

#endif
