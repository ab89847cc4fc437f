/* Measures a job's devices and links for hardware.yaml: the GEMM rate, the memory bandwidth, and
 * each collective by size, through the kernels and transports that training uses. */
#ifndef BT_WORKER_RANK_MEASURE_H
#define BT_WORKER_RANK_MEASURE_H

#include "comm/world.h"
#include "spec/spec.h"

/* Every rank calls it. The first writes hardware.yaml into the spec's run folder. */
bt_status bt_measure_hardware(bt_spec *spec, bt_world *world, bt_error *err);

#endif
