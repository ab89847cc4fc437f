/* A whole pipeline's step: plays the schedule's table with each action's own time. */
#ifndef BT_PLANNER_TIMELINE_H
#define BT_PLANNER_TIMELINE_H

#include "planner/simulated_step.h"

typedef struct {
    bt_mesh mesh;
    const bt_pipeline_table *table;
    const bt_stage_cut *cut;
    double transfer_seconds;
    const bt_stage_times *stages; /* one that was not simulated has all zeros; the first was */
} bt_timeline;

bt_status bt_timeline_play(const bt_timeline *timeline, bt_duration *step, bt_error *err);

#endif
