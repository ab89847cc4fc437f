/* The device and the precision that a rank works with. Nothing falls back quietly. */
#ifndef BT_TRAIN_HARDWARE_H
#define BT_TRAIN_HARDWARE_H

#include "comm/world.h"
#include "device/device.h"
#include "graph/graph.h"
#include "spec/spec.h"

/* Opens this rank's device, and settles the spec's `device` and `precision`. Every rank calls it.
 */
bt_status bt_hardware_open(bt_spec *spec, bt_world *world, bt_device **out, bt_error *err);

/* Of a settled spec. */
bt_precision bt_precision_of(const bt_spec *spec);

/* What the rank with the least may still allocate. Every rank calls it. */
size_t bt_hardware_room(const bt_device *device, const bt_world *world);

#endif
