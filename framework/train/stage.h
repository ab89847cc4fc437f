/* A rank's programs on its device, run by the pipeline schedule. Without a pipeline that is a
 * gradient accumulation loop over the micro-batches. */
#ifndef BT_TRAIN_STAGE_H
#define BT_TRAIN_STAGE_H

#include "base/metrics.h"
#include "runtime/profile.h"
#include "train/batch_loader.h"
#include "train/p2p_buffers.h"
#include "train/replica_sync.h"
#include "train/updater.h"

/* The memory of one micro-batch in flight: its saved activations, and the programs bound to them.
 */
typedef struct {
    void *kept;
    bt_executable *chunks[BT_PURPOSE_COUNT][BT_SPEC_INTERLEAVE_MAX];
} bt_stash;

/* Initialise the first three members, which are borrowed, and release it whether or not it
 * opened. */
typedef struct bt_stage {
    const bt_plan *plan; /* with its parameter store allocated */
    bt_device *device;
    const bt_groups *groups;

    bt_batch_loader loader;
    bt_tensor loss, loss_scale;
    bt_metric_sums metrics[BT_PURPOSE_COUNT];
    bt_named_metric *named; /* room for every metric of a step */
    void *scratch;
    bt_stash *stashes;
    bt_tensor boundaries[BT_BOUNDARY_COUNT];
    bt_p2p_buffers p2p_buffers;
    bt_replica_sync sync;
    bt_updater updater;
    bt_profile *profile; /* while set, programs are timed into it node by node */
} bt_stage;

bt_status bt_stage_open(bt_stage *stage, const bt_spec *spec, bt_error *err);
void bt_stage_release(bt_stage *stage);

/* Runs the loader's micro-batches, and leaves in `loss` this rank's part of their summed loss times
 * `scale`. */
bt_status bt_stage_run(bt_stage *stage, bt_purpose purpose, double scale, bt_error *err);

/* The same in pieces, for the planner, which reads its clocks in between. */
bt_status bt_stage_begin(bt_stage *stage, bt_error *err);
bt_status bt_stage_run_slot(bt_stage *stage, bt_purpose purpose, const bt_pipeline_slot *slot,
                            bt_error *err);
bt_status bt_stage_end(const bt_stage *stage, bt_error *err);

#endif
