/* Lower bounds on a layout's estimate, which take no compilation of that layout. */
#ifndef BT_PLANNER_LOWER_BOUND_H
#define BT_PLANNER_LOWER_BOUND_H

#include "planner/job_profile.h"
#include "planner/machine.h"

typedef struct {
    double memory_bytes, step_seconds;
} bt_lower_bound;

/* The spec's micro-batch and recompute must be settled, and the pipeline not interleaved. */
bt_lower_bound bt_lower_bound_of(bt_job_profile *profile, const bt_machine *machine,
                                 const bt_spec *spec, const bt_mesh *mesh);

#endif
