/* A pipeline stage's once-a-step collectives among the replicas. They run on a stream of their own
 * beside the stage's actions: each chunk's all-gathers from the start of the step, which the bubble
 * hides, and its gradient reductions from its last action on. */
#ifndef BT_TRAIN_REPLICA_SYNC_H
#define BT_TRAIN_REPLICA_SYNC_H

#include "train/plan.h"

/* Initialise the first three members, which are borrowed, and release it whether or not it
 * opened. */
typedef struct {
    const bt_plan *plan;
    bt_device *device;
    const bt_groups *groups;
    void *workspace;
    struct bt_chunk_sync {
        bt_executable *executable; /* or NULL */
        void *done;                /* an event */
    } chunks[BT_SYNC_KINDS][BT_SPEC_INTERLEAVE_MAX];
} bt_replica_sync;

bt_status bt_replica_sync_open(bt_replica_sync *sync, bt_error *err);
void bt_replica_sync_release(bt_replica_sync *sync);

/* Starts a chunk's collectives after all that the compute stream has queued. */
bt_status bt_replica_sync_start(bt_replica_sync *sync, bt_sync_kind kind, int virtual_stage,
                                bt_error *err);
bt_status bt_replica_sync_await(const bt_replica_sync *sync, bt_sync_kind kind, int virtual_stage,
                                bt_error *err);

/* The SMs that an action leaves to them. They are in flight during about the first and the last
 * round of micro-batches. */
int bt_replica_sync_sms(const bt_replica_sync *sync, bt_action action, int64_t micro_batches);

#endif
