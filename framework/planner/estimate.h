/* The estimate of a job's memory, traffic and time, made before it queues and with no GPU, data or
 * weights. */
#ifndef BT_PLANNER_ESTIMATE_H
#define BT_PLANNER_ESTIMATE_H

#include "planner/machine.h"

typedef struct {
    bt_machine machine;
    bt_mesh mesh;
    int64_t parameters;
    bool fits;
    bt_memory memory; /* of the rank that needs most, like memory_bytes */
    size_t memory_bytes;
    size_t offloaded_bytes;     /* the most that a rank keeps in host memory */
    double sent[BT_AXIS_COUNT]; /* in a step, by the rank that sends most along each axis */
    double bubble;
    double checkpoint_bytes, peak_disk_bytes;
    double step_seconds;    /* an estimate; on a CPU it serves only to compare layouts */
    double exposed_seconds; /* of communication, on the slowest stage */
    char reason[400];       /* why `parallel: auto` chose this layout */
} bt_estimate;

/* Estimates the job, and resolves what the spec left to `auto`, as a run would. */
bt_status bt_estimate_job(bt_spec *spec, bt_estimate *out, bt_error *err);

/* Estimates the spec's own layout, for the machine in `out`. */
bt_status bt_estimate_layout(bt_spec *spec, bt_estimate *out, bt_error *err);

/* Simulates one pipeline stage of out->mesh, and gives its memory. Nothing in the spec may be left
 * to `auto`. */
bt_status bt_estimate_add_stage(const bt_spec *spec, int stage, bt_estimate *out, bt_memory *memory,
                                bt_error *err);

/* An estimate takes the other stages to do no more than these. */
bool bt_stage_is_simulated(const bt_spec *spec, const bt_mesh *mesh, int stage);

/* What a rank of the layout may allocate, beside NCCL's buffers. */
size_t bt_layout_room(const bt_machine *machine, const bt_spec *spec, const bt_mesh *mesh);

#endif
