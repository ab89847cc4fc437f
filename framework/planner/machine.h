/* The device that a plan is for, and how long a step would take on it. */
#ifndef BT_PLANNER_MACHINE_H
#define BT_PLANNER_MACHINE_H

#include "planner/network.h"
#include "spec/spec.h"

/* Takes resources.gpu_type; else this machine's GPU or CPU, as a run here would; else, if the
 * spec asks for GPUs, the first in hardware.yaml or an H100. Settles the spec's device and
 * precision. */
bt_status bt_machine_choose(bt_spec *spec, bt_machine *out, bt_error *err);

/* The dense bf16 peak of the GPU with that driver's name, or 0 if it is not known. */
double bt_machine_peak_flops(const char *device);

/* How long compute-bound and memory-bound work take in a step, by the site's measurements if any.
 */
double bt_machine_compute_seconds(const bt_machine *machine, const bt_spec *spec, double flops);
double bt_machine_memory_seconds(const bt_machine *machine, double bytes);
double bt_machine_offload_seconds(double bytes);

/* What the CUDA context takes beside a rank's own allocations; 0 on a CPU. */
size_t bt_context_bytes(const bt_spec *spec);

/* What a rank may allocate. */
size_t bt_machine_room(const bt_machine *machine, const bt_spec *spec);

bt_network bt_machine_network(const bt_machine *machine, const bt_spec *spec, const bt_mesh *mesh);

#endif
