/* What a decoder's programs share on the device, by the name of its port. */
#ifndef BT_INFER_RESIDENTS_H
#define BT_INFER_RESIDENTS_H

#include "train/checkpoint/checkpoint.h"

typedef struct {
    bt_name name;
    void *data;
} bt_resident;

/* Start it with the device, which is borrowed. */
typedef struct {
    bt_device *device;
    BT_ARRAY(bt_resident) all;
    size_t parameter_bytes;
} bt_residents;

void bt_residents_release(bt_residents *residents);

/* Reads the graph's parameters, each straight into the type that the graph wants. */
bt_status bt_residents_load(bt_residents *residents, const bt_graph *g,
                            const bt_checkpoint *checkpoint, bt_error *err);

/* The memory of a port, which is allocated if the name is new. */
bt_status bt_residents_find(bt_residents *residents, const bt_graph *g, const bt_port *port,
                            void **data, bt_error *err);

#endif
