/* Runs a stage's update program. */
#ifndef BT_TRAIN_UPDATER_H
#define BT_TRAIN_UPDATER_H

#include "base/metrics.h"
#include "train/plan.h"

struct bt_stage;

typedef struct {
    const struct bt_stage *stage;
    bt_tensor rates, step, grad_norm, layer_norms;
    bt_executable *update;
} bt_updater;

/* The stage is borrowed, and has its scratch arena and metrics. Release it either way. */
bt_status bt_updater_open(bt_updater *updater, const struct bt_stage *stage, bt_error *err);
void bt_updater_release(bt_updater *updater);

/* Takes the optimizer's step number `step`, and leaves the gradient norm in `grad_norm`. */
bt_status bt_updater_step(const bt_updater *updater, const bt_spec *spec, int64_t step,
                          bt_error *err);

/* Waits for the update, and writes a metric for each of the plan's per-layer norms. */
bt_status bt_updater_read_layer_norms(const bt_updater *updater, bt_named_metric *out,
                                      bt_error *err);

#endif
