/* What each block of a job's step costs, read from its compiled programs on one or two ranks. They
 * include an objective's frozen model, adapters and frozen weights, whatever the model's family. */
#ifndef BT_PLANNER_JOB_PROFILE_H
#define BT_PLANNER_JOB_PROFILE_H

#include "train/plan.h"

typedef struct {
    double flops, bytes_moved;
    double saved_bytes; /* from the forward to the backward pass */
} bt_block_work;

/* What is outside the blocks counts with its pipeline neighbour. */
typedef struct {
    bt_block_work per_row;
    bt_block_work on_experts;   /* for a micro-batch of any size, such as merging their adapters */
    double sent[BT_AXIS_COUNT]; /* for a row, by one of two tensor, context or expert ranks */
} bt_block_cost;

typedef struct {
    const bt_bucket *bucket;
    int block;
    bool read_forward, read_backward;
    /* On a rank of the layout that the profile is `sharded_for`. */
    bt_axis axis;
    double replicas, elements, stored_bytes;
} bt_matrix_use;

/* Each part is compiled when it is first asked for. One that cannot be compiled costs nothing. */
typedef struct {
    bt_spec spec;
    bt_store store;   /* of the whole model on one rank */
    bt_stage_cut cut; /* for the last number of chunks that was asked for */
    BT_ARRAY(bt_matrix_use) matrices;
    bt_mesh sharded_for;
    double update_bytes_moved; /* for each trained element; its GEMMs depend on the shapes */
    struct bt_block_costs {
        bool compiled;
        bt_block_cost *items; /* by block, or NULL */
    } by_recompute[BT_SPEC_RECOMPUTE_BLOCK + 1], over_experts[BT_SPEC_RECOMPUTE_BLOCK + 1],
        by_axis[BT_AXIS_COUNT];
} bt_job_profile;

/* `micro_batch` is the largest that a layout may have, so that no layout pays less for a row of
 * what a micro-batch costs whatever its size. The profile borrows from the spec. */
bt_job_profile bt_job_profile_start(const bt_spec *spec, int64_t micro_batch);
void bt_job_profile_release(bt_job_profile *profile);

/* The blocks on one rank. The first call also fills in the store, the matrices and the update. */
const bt_block_cost *bt_job_profile_work(bt_job_profile *profile, bt_spec_recompute recompute);

/* The blocks on one of two expert ranks, which recompute what one rank alone saves. */
const bt_block_cost *bt_job_profile_expert_work(bt_job_profile *profile,
                                                bt_spec_recompute recompute);

/* The blocks on one of two tensor or context ranks, for their traffic. */
const bt_block_cost *bt_job_profile_traffic(bt_job_profile *profile, bt_axis axis);

#endif
