/* The device that a plan is for, and how long a step would take on it. */
#ifndef BT_PLANNER_MACHINE_H
#define BT_PLANNER_MACHINE_H

#include "planner/simulated_step.h"
#include "spec/gpus.h"

/* Takes resources.gpu_type; else this machine's GPU or CPU, as a run here would; else an H100 if
 * the spec asks for GPUs. Settles the spec's device and precision. */
bt_status bt_machine_choose(bt_spec *spec, bt_machine *out, bt_error *err);

/* What a rank may allocate. */
size_t bt_machine_room(const bt_machine *machine, const bt_spec *spec);

/* The estimated time of a step. For a CPU it serves only to compare layouts. */
double bt_step_seconds(const bt_machine *machine, const bt_spec *spec, const bt_mesh *mesh,
                       const bt_simulated_step *rank);

#endif
