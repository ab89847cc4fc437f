/* The pipeline schedule of one stage: 1F1B, or interleaved 1F1B if it holds several virtual stages.
 *
 * All stages' work is laid out in time slots, a forward or backward pass taking one. A tensor is
 * sent just before the slot of the pass that needs it, and both the sender and the receiver list
 * the transfer in that slot. Every stage goes through the slots in order, so the schedule cannot
 * deadlock. */
#ifndef BT_PASSES_PIPELINE_SCHEDULE_H
#define BT_PASSES_PIPELINE_SCHEDULE_H

#include "comm/transport.h"
#include "passes/parallel.h"

/* A send to `stage`, or a receive from it. A stash holds one micro-batch's saved activations and
 * boundary tensors in one virtual stage, from its forward to its backward pass. */
typedef struct {
    bt_boundary boundary;
    int stage, stash;
} bt_send_recv;

typedef struct {
    bt_send_recv send_recvs[BT_TRANSFERS_MAX]; /* one group, before the slot's pass */
    int send_recv_count;
    bool works, backward;
    int virtual_stage, stash; /* `virtual_stage` counts this stage's own chunks */
    int64_t micro_batch;
} bt_pipeline_slot;

typedef struct {
    BT_ARRAY(bt_pipeline_slot) slots;
    int stashes;
} bt_pipeline_schedule;

/* Without `backward`, each slot runs a whole program. The caller frees out->slots either way. */
bt_status bt_pipeline_schedule_create(const bt_mesh *mesh, int64_t micro_batches, bool backward,
                                      bt_pipeline_schedule *out, bt_error *err);

/* The pipeline bubble: the fraction of the slots in which the stage idles. */
double bt_pipeline_schedule_bubble(const bt_pipeline_schedule *schedule);

#endif
