/* The estimate of a job's memory, traffic and time, made before it queues and with no GPU, data or
 * weights. */
#ifndef BT_PLANNER_ESTIMATE_H
#define BT_PLANNER_ESTIMATE_H

#include "planner/simulated_step.h"

typedef struct {
    bt_machine machine;
    bt_mesh mesh;
    int64_t parameters;
    bool fits;
    bt_memory memory; /* of the rank that needs most, like memory_bytes */
    size_t memory_bytes;
    size_t peak_activation_bytes; /* of any rank */
    size_t offloaded_bytes;       /* the most that a rank keeps in host memory */
    double sent[BT_AXIS_COUNT];   /* in a step, by the rank that sends most along each axis */
    double bubble;
    double checkpoint_bytes, peak_disk_bytes;
    double step_seconds;    /* an estimate; on a CPU it serves only to compare layouts */
    double exposed_seconds; /* what the step would gain if communication were free */
    int busiest_stage;
    bt_duration busy; /* that stage's step without the bubble */
    char reason[400]; /* why `parallel: auto` chose this layout */
} bt_estimate;

/* Estimates the job, and resolves what the spec left to `auto`, as a run would. */
bt_status bt_estimate_job(bt_spec *spec, bt_estimate *out, bt_error *err);

/* Estimates the spec's own layout, for the machine in `out`. */
bt_status bt_estimate_layout(bt_spec *spec, bt_estimate *out, bt_error *err);

/* Simulates a step of out->mesh. Nothing in the spec may be left to `auto`. It stops at a stage
 * that needs more than `room` or is busy for `seconds`, and leaves that one's memory or time in
 * `out`. */
bt_status bt_estimate_step(const bt_spec *spec, size_t room, double seconds, bt_estimate *out,
                           bt_error *err);

/* What a rank of the layout may allocate, beside NCCL's buffers. */
size_t bt_layout_room(const bt_machine *machine, const bt_spec *spec, const bt_mesh *mesh);

#endif
