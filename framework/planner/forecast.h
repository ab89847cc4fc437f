/* What a job will need, known before it queues and with no GPU, data or weights. */
#ifndef BT_PLANNER_FORECAST_H
#define BT_PLANNER_FORECAST_H

#include "planner/machine.h"

typedef struct {
    bt_machine machine;
    bt_mesh mesh;
    int64_t parameters;
    bool fits;
    bt_memory memory; /* of the fullest rank, as is the next */
    size_t memory_bytes;
    double sent[BT_AXIS_COUNT]; /* in a step, by the rank that sends most along each axis */
    double bubble;
    double checkpoint_bytes, peak_disk_bytes;
    double step_seconds; /* an estimate, or 0 where there is none */
} bt_forecast;

/* Settles what the spec left to `auto`, as a run would. */
bt_status bt_forecast_job(bt_spec *spec, bt_forecast *out, bt_error *err);

/* For a job that does not fit: the layout of the same ranks that does and shares least, with the
 * micro-batch and recompute left to `auto`. False if there is none. */
bool bt_find_fitting_layout(const bt_spec *spec, const bt_machine *machine, bt_spec_parallel *out);

#endif
