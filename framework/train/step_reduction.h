/* The one host all-reduce of a steady step. Whatever the ranks must tell each other in every step
 * travels in it. Its length never changes, so MPI adds in the same order in every step. */
#ifndef BT_TRAIN_STEP_REDUCTION_H
#define BT_TRAIN_STEP_REDUCTION_H

#include "comm/world.h"
#include "train/rollouts.h"

/* The training loop's flags. Each is raised for all ranks if any rank raises it. */
typedef enum {
    BT_STEP_STOP_REQUESTED,
    BT_STEP_CHECKPOINT_DUE,
    BT_STEP_STILL_SAVING,
    BT_STEP_RECORDING_FAILED,
    BT_STEP_FLAG_COUNT,
} bt_step_flag;

typedef struct {
    bool raised[BT_STEP_FLAG_COUNT];
} bt_step_flags;

/* A rank's time in training steps, and the parts of it spent waiting for others and for data. */
typedef struct {
    double step_ms, waiting_ms, data_ms;
} bt_rank_times;

/* All members are doubles, as it is reduced as a vector. */
typedef struct {
    double loss;
    double next_normalizer, lacks_next_batch;
    double has_update_metrics;
    double rollouts[BT_ROLLOUT_SUMS];
    double flags[BT_STEP_FLAG_COUNT];
} bt_step_sums;

/* Its parts lie in one allocation, in this order. Start it as {0}. */
typedef struct {
    bt_step_sums *sums;
    double *metrics;
    bt_rank_times *ranks; /* each rank fills its own element, so the sum gathers them */
    size_t count;         /* of doubles in all */
} bt_step_reduction;

bt_status bt_step_reduction_init(bt_step_reduction *reduction, const bt_world *world,
                                 size_t metrics, bt_error *err);
void bt_step_reduction_release(bt_step_reduction *reduction);

void bt_step_reduction_clear(const bt_step_reduction *reduction);

/* Every rank calls it. */
void bt_step_reduction_run(const bt_step_reduction *reduction, const bt_world *world);

#endif
