/* The device and the precision that a rank works with. Nothing falls back quietly. */
#ifndef BT_STATE_HARDWARE_H
#define BT_STATE_HARDWARE_H

#include "comm/world.h"
#include "device/device.h"
#include "graph/graph.h"
#include "spec/spec.h"

/* GPU memory left free, since kernels load and CUDA graphs grow after a step's memory has been
 * planned. */
#define BT_GPU_RESERVE_BYTES ((size_t)768 << 20)

bool bt_spec_needs_gpu(const bt_spec *spec);

/* Settles the spec's `device` and `precision`. */
bt_status bt_settle_device(bt_spec *spec, bool gpu, bt_error *err);

/* The threads of each of `ranks` CPU ranks on this machine. */
int bt_cpu_threads(const bt_spec *spec, int ranks);

/* Opens this rank's device, and settles the spec's `device` and `precision`. Every rank calls it.
 */
bt_status bt_hardware_open(bt_spec *spec, bt_world *world, bt_device **out, bt_error *err);

/* These take a spec whose `auto` values are resolved. */
bt_precision bt_precision_of(const bt_spec *spec);
bt_target bt_target_of(const bt_spec *spec);
const char *bt_recompute_name(const bt_spec *spec);

/* The free memory of the rank that has least. Every rank calls it. */
size_t bt_hardware_room(const bt_device *device, const bt_world *world);

#endif
