/* One rank's programs and the memory that they need, made without a device. */
#ifndef BT_TRAIN_PLAN_H
#define BT_TRAIN_PLAN_H

#include "blutrain/objective.h"
#include "passes/compile.h"
#include "passes/pipeline_schedule.h"
#include "state/store.h"
#include "train/batch_loader.h"
#include "train/layer_norms.h"
#include "train/offload_plan.h"

typedef enum {
    BT_EVALUATE, /* adds a micro-batch's loss to "loss" */
    BT_TRAIN,    /* adds its gradients too */
    BT_PURPOSE_COUNT,
} bt_purpose;

typedef struct {
    bt_program *chunks[BT_SPEC_INTERLEAVE_MAX]; /* one for each virtual stage */
    bt_pipeline_schedule schedule;
    bt_metric_names metrics; /* of all stages, and in training of the optimizer too */
} bt_work;

/* Of train/replica_sync.h. */
typedef enum { BT_SYNC_GATHER, BT_SYNC_REDUCE, BT_SYNC_KINDS } bt_sync_kind;

typedef struct {
    bt_mesh mesh;
    bt_work work[BT_PURPOSE_COUNT]; /* BT_TRAIN only in a plan for training */
    bt_program *update;
    bt_program *syncs[BT_SYNC_KINDS][BT_SPEC_INTERLEAVE_MAX]; /* of a pipeline with replicas */
    size_t sync_bytes;                                        /* their scratch */
    bt_offload_plan offload;
    bt_metric_names layer_norms; /* that the update measures */
    size_t host_metrics;         /* those of rollouts */
    bt_normalizer normalizer;
    int64_t trained_elements; /* of the whole model */
    bt_store store;           /* laid out, not allocated */
    size_t arena_bytes[BT_ARENA_COUNT];
    size_t pass_bytes; /* the activations, before the update adds its scratch */
    bt_stage_cut cut;
    bt_pipeline_table table; /* of training */
    bt_savings savings;      /* of train/zero_bubble_fit.h */
    bool is_trial;
    int p2p_buffers;
    bt_type boundaries[2]; /* the activations and the gradients that stages send; else scalars */
} bt_plan;

/* The device mesh of the spec's layout, for `ranks` ranks. */
bt_mesh bt_mesh_of(const bt_spec *spec, int ranks, int rank);

/* Nothing in the spec may be left to `auto`. The caller releases the plan either way. */
bt_status bt_plan_create(const bt_spec *spec, bt_mesh mesh, bool training, bt_plan *plan,
                         bt_error *err);
/* Plans only the training step's programs, which set the memory. Such a plan cannot validate. */
bt_status bt_plan_estimate(const bt_spec *spec, bt_mesh mesh, bt_plan *plan, bt_error *err);
void bt_plan_release(bt_plan *plan);

/* The stashes that the schedules need, and the bytes of saved activations in one. */
size_t bt_plan_stashes(const bt_plan *plan);
size_t bt_plan_stash_bytes(const bt_plan *plan, size_t stash);

/* The bytes of a P2P buffer, which can hold any tensor that the stage sends or receives. */
size_t bt_plan_p2p_buffer_bytes(const bt_plan *plan);

/* The bytes of the master weights and the optimizer state of the whole model, in fp32. */
bt_status bt_checkpoint_bytes(const bt_spec *spec, double *bytes, bt_error *err);

typedef struct {
    size_t weights, gradients, optimizer, activations;
    size_t of_passes; /* the part of the activations that the forward and backward passes need */
    size_t stashed;   /* and of that, what a pipeline saves between them */
    size_t offloaded; /* in host memory, so the others count it only on a CPU */
} bt_memory;

bt_memory bt_plan_memory_use(const bt_plan *plan);
size_t bt_memory_total(bt_memory memory);

#endif
