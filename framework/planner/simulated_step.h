/* A simulated step: one rank's real programs, run on the mock device with a clock for each stream.
 */
#ifndef BT_PLANNER_SIMULATED_STEP_H
#define BT_PLANNER_SIMULATED_STEP_H

#include "planner/machine.h"
#include "train/plan.h"

typedef struct {
    double seconds;
    double compute; /* the same if communication were free */
} bt_duration;

/* How long a stage's actions take once their tensors have arrived. */
typedef struct {
    /* By virtual stage, segment, and BT_FIRST_MICRO_BATCH and BT_LAST_MICRO_BATCH. */
    bt_duration actions[BT_SPEC_INTERLEAVE_MAX][BT_SEGMENT_COUNT][4];
    /* By virtual stage: when its weights are gathered, and how long its gradients' reduction takes.
     */
    double gathered_at[BT_SPEC_INTERLEAVE_MAX], reduction[BT_SPEC_INTERLEAVE_MAX];
    bt_duration update, busy; /* `busy` is of the whole step */
} bt_stage_times;

typedef struct {
    bt_memory memory;
    size_t memory_bytes;        /* all that the allocator holds */
    double sent[BT_AXIS_COUNT]; /* bytes */
    bt_pipeline_table table;
    bt_stage_cut cut;
    size_t boundary_bytes;
    bt_stage_times times;
} bt_simulated_step;

/* Nothing in the spec may be left to `auto`. `threads` are those of a CPU rank. The caller releases
 * the step either way. */
bt_status bt_simulate_step(const bt_spec *spec, const bt_machine *machine, bt_mesh mesh,
                           int threads, bt_simulated_step *out, bt_error *err);
void bt_simulated_step_release(bt_simulated_step *step);

/* Simulates a step on every rank of the mesh, and checks their messages for deadlock. */
bt_status bt_check_layout(const bt_spec *spec, const bt_machine *machine, bt_mesh mesh,
                          bt_error *err);

#endif
