/* The device that a plan is for, and how long a step would take on it. */
#ifndef BT_PLANNER_MACHINE_H
#define BT_PLANNER_MACHINE_H

#include "planner/network.h"
#include "planner/simulated_step.h"
#include "spec/gpus.h"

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

/* What a rank may allocate. */
size_t bt_machine_room(const bt_machine *machine, const bt_spec *spec);

bt_network bt_machine_network(const bt_machine *machine, const bt_spec *spec, const bt_mesh *mesh);

/* The seconds of a step's collectives: on the compute stream, and on the communication stream. */
typedef struct {
    double blocking, overlapping;
} bt_communication;

bt_communication bt_communication_of(const bt_network *network, const bt_mesh *mesh,
                                     const bt_simulated_step *rank);

typedef struct {
    double seconds, exposed_communication;
} bt_step_time;

/* The estimated time of a step. Where the machine's rates are not known, it serves only to compare
 * layouts. */
bt_step_time bt_step_time_of(const bt_machine *machine, const bt_spec *spec, const bt_mesh *mesh,
                             const bt_simulated_step *rank, bt_communication communication);

#endif
