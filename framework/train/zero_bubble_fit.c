#include "train/zero_bubble_fit.h"

#include <stdlib.h>

#include "state/hardware.h"

/* The stage's first rank stands for it. That has the largest shards, and ranks that went by their
 * own could disagree on their collectives' segments. */
static bt_mesh at_stage(bt_mesh mesh, int stage)
{
    mesh.rank = 0;
    mesh.rank = bt_mesh_rank_at(&mesh, BT_AXIS_PIPELINE, stage);
    return mesh;
}

/* The most activations of a stage under 1F1B, or the first that reach `enough`. */
static bt_status activations_of_1f1b(const bt_spec *spec, bt_mesh mesh, bt_trial *trial,
                                     size_t enough, size_t *most, bt_error *err)
{
    mesh.zero_bubble = false;
    mesh.interleave = 1;
    bt_stage_cut cut = {0};
    bt_status status = BT_OK;
    *most = 0;
    for (int stage = 0; stage < mesh.sizes[BT_AXIS_PIPELINE] && *most < enough && status == BT_OK;
         stage++) {
        bt_trial_bytes memory = {0};
        if (bt_stage_stands_out(&cut, &mesh, stage))
            status = trial(spec, at_stage(mesh, stage), (bt_savings){0}, &cut, &memory, err);
        *most = BT_MAX(*most, memory.activations);
    }
    free(cut.loads);
    return status;
}

/* Fusion changes what is saved, so only a compiled program tells whether the savings are enough. */
static bt_status raise_savings(const bt_spec *spec, bt_mesh mesh, bt_trial *trial,
                               bt_stage_cut *cut, bt_savings *savings, bt_error *err)
{
    const bool may_recompute = spec->train.recompute != BT_SPEC_RECOMPUTE_BLOCK;
    const bool has_head = bt_mesh_index(&mesh, BT_AXIS_PIPELINE) == 0;
    if (!may_recompute && !has_head)
        return BT_OK;
    bt_trial_bytes memory;
    size_t limit;
    BT_TRY(err, trial(spec, mesh, *savings, cut, &memory, err));
    BT_TRY(err, activations_of_1f1b(spec, mesh, trial, memory.activations, &limit, err));
    const double stashed = (double)memory.stashed;
    double *share = &savings->recomputed_share;
    while (may_recompute && memory.activations > limit && *share < 1) {
        *share += BT_MAX((double)(memory.activations - limit) / stashed, *share / 2);
        BT_TRY(err, trial(spec, mesh, *savings, cut, &memory, err));
    }
    /* Fewer rows of logits are slower, so they must save a percent. */
    const int64_t least_rows = bt_target_of(spec) == BT_TARGET_CUDA ? 128 : 8;
    for (int64_t rows = 16 * least_rows;
         has_head && memory.activations > limit && rows >= least_rows; rows /= 2) {
        bt_trial_bytes less;
        BT_TRY(err, trial(spec, mesh, (bt_savings){*share, rows}, cut, &less, err));
        if (less.activations <= limit ||
            less.activations < memory.activations - memory.activations / 100)
            savings->logit_rows = rows, memory = less;
    }
    return BT_OK;
}

bt_status bt_zero_bubble_fit(const bt_spec *spec, bt_mesh mesh, bt_trial *trial,
                             bt_savings *savings, bt_error *err)
{
    *savings = (bt_savings){0};
    if (!mesh.zero_bubble)
        return BT_OK;
    bt_stage_cut cut = {0};
    const bt_status status = raise_savings(
        spec, at_stage(mesh, bt_mesh_index(&mesh, BT_AXIS_PIPELINE)), trial, &cut, savings, err);
    free(cut.loads);
    return status;
}
