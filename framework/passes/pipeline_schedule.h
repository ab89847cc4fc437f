/* What a pipeline stage does in a step, as data: 1F1B, interleaved if it holds several chunks.
 *
 * All stages' work is laid out on one clock, a task taking one tick. A tensor travels just before
 * the tick of the task that needs it, and both ends list that transfer at that tick. Every stage
 * goes through the ticks in order, so no stage can wait for another in a circle. */
#ifndef BT_PASSES_PIPELINE_SCHEDULE_H
#define BT_PASSES_PIPELINE_SCHEDULE_H

#include "comm/transport.h"
#include "passes/parallel.h"

/* A slot holds what one micro-batch leaves in one chunk between its forward and backward pass. */
typedef struct {
    bt_boundary boundary;
    int stage, stash;
} bt_send_recv;

typedef struct {
    bt_send_recv send_recvs[BT_TRANSFERS_MAX]; /* first, and together */
    int send_recv_count;
    bool works, backward;
    int virtual_stage, stash; /* `turn` counts this stage's own chunks */
    int64_t micro_batch;
} bt_pipeline_slot;

typedef struct {
    BT_ARRAY(bt_pipeline_slot) slots;
    int stashes;
} bt_pipeline_schedule;

/* With no `backward`, each task is a whole program. The caller frees the ticks either way. */
bt_status bt_pipeline_schedule_create(const bt_mesh *mesh, int64_t micro_batches, bool backward,
                                      bt_pipeline_schedule *out, bt_error *err);

/* The share of the ticks in which the stage does no work. */
double bt_pipeline_schedule_bubble(const bt_pipeline_schedule *schedule);

#endif
