/* Runs a stage's update program. */
#ifndef BT_TRAIN_UPDATER_H
#define BT_TRAIN_UPDATER_H

#include "base/metrics.h"
#include "runtime/profile.h"
#include "train/metric_sums.h"
#include "train/offload.h"
#include "train/plan.h"

/* Initialise the first three members, which are borrowed, and release it whether or not it
 * opened. */
typedef struct {
    const bt_plan *plan;
    bt_device *device;
    const bt_groups *groups;

    bt_tensor rates, step, grad_norm, layer_norms;
    bt_executable *update;
    bt_offload *offload; /* or NULL */
} bt_updater;

bt_status bt_updater_open(bt_updater *updater, void *scratch_arena, const bt_metric_sums *metrics,
                          bt_error *err);
void bt_updater_release(bt_updater *updater);

/* Under optimizer.offload, call it once the backward passes are queued. */
bt_status bt_updater_prefetch(const bt_updater *updater, bt_error *err);

/* Takes the optimizer's step number `step`, and leaves the gradient norm in `grad_norm`. It is
 * timed into `profile`, unless that is NULL. */
bt_status bt_updater_step(const bt_updater *updater, const bt_spec *spec, int64_t step,
                          bt_profile *profile, bt_error *err);

/* Waits for the update, and writes a metric for each of the plan's per-layer norms. */
bt_status bt_updater_read_layer_norms(const bt_updater *updater, bt_named_metric *out,
                                      bt_error *err);

#endif
