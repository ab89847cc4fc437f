/* Runs one real rank of a layout on this machine's device, with random weights and tokens. A
 * stand-in for each collective holds as many SMs as NCCL may take, moves as many bytes through
 * memory, and lasts as long as the planner's network says. */
#ifndef BT_PLANNER_EMULATOR_H
#define BT_PLANNER_EMULATOR_H

#include "planner/estimate.h"

typedef struct {
    char device[256];
    int rank;
    double step_seconds;
    double compute_seconds; /* the rank's step with free communication and no bubble */
    double bubble_seconds;  /* of the step, and modelled: the other stages do not run */
} bt_emulation;

/* The spec and the estimate are as bt_estimate_job left them. */
bt_status bt_emulate(const bt_spec *spec, const bt_estimate *estimate, bt_emulation *out,
                     bt_error *err);

#endif
