/* Pipeline schedules: 1F1B, interleaved 1F1B, and the zero-bubble schedule ZB-V.
 *
 * A schedule is a table of actions, by stage and time slot. An action runs one segment of a model
 * chunk on one micro-batch, and is listed in the slot in which it ends. Its result is sent at the
 * start of the next, and both the sender and the receiver list the transfer there. Every stage goes
 * through the slots in order, so the schedule cannot deadlock. */
#ifndef BT_PASSES_PIPELINE_SCHEDULE_H
#define BT_PASSES_PIPELINE_SCHEDULE_H

#include "comm/transport.h"
#include "passes/parallel.h"

typedef struct {
    bool works; /* whether an action ends here */
    uint8_t segment, virtual_stage;
    int32_t micro_batch;
} bt_action;

typedef struct {
    bt_mesh mesh;
    int64_t micro_batches;
    bool trains;                 /* otherwise an action runs a whole program */
    int spared_stashes;          /* of the two for each stage that a ZB-V rank may have */
    BT_ARRAY(bt_action) actions; /* by slot, then by stage */
} bt_pipeline_table;

/* As if all actions took as long. The caller frees table->actions either way. */
bt_status bt_pipeline_table_fill(bt_pipeline_table *table, bt_error *err);

/* The micro-batches that a chunk may have in flight under ZB-V. */
int bt_zero_bubble_room(const bt_pipeline_table *table, int chunk);

enum { BT_NO_CHUNK = -1, BT_NO_P2P_BUFFER = -1 };

/* The chunk from which the stage's action takes a tensor, and the one to which it gives one. */
int bt_action_source(const bt_pipeline_table *table, int stage, bt_action action);
int bt_action_target(const bt_pipeline_table *table, int stage, bt_action action);

/* Which of BT_FIRST_MICRO_BATCH and BT_LAST_MICRO_BATCH it is. */
static inline unsigned bt_first_or_last(int64_t micro_batch, int64_t first, int64_t end)
{
    return (micro_batch == first ? BT_FIRST_MICRO_BATCH : 0) |
           (micro_batch == end - 1 ? BT_LAST_MICRO_BATCH : 0);
}

/* A P2P buffer holds a tensor between an action and a transfer, so that they can overlap. */
typedef struct {
    bool sends, of_gradient;
    int stage, p2p_buffer;
    int virtual_stage; /* of this rank's end */
} bt_send_recv;

/* A stash holds one micro-batch's saved activations in one virtual stage, from its first segment to
 * its last. */
typedef struct {
    bt_send_recv send_recvs[BT_TRANSFERS_MAX]; /* one group, before the slot's action */
    int send_recv_count;
    bt_action action;
    int stash, recv_buffer, send_buffer;
} bt_pipeline_slot;

/* One stage's column of the table. */
typedef struct {
    BT_ARRAY(bt_pipeline_slot) slots;
    BT_ARRAY(unsigned) stashes; /* a bit for each virtual stage that uses it */
    int p2p_buffers;
} bt_pipeline_schedule;

/* The caller releases the schedule either way. */
bt_status bt_pipeline_schedule_create(const bt_pipeline_table *table, int stage,
                                      bt_pipeline_schedule *out, bt_error *err);
void bt_pipeline_schedule_release(bt_pipeline_schedule *schedule);

/* The pipeline bubble: the fraction of a step in which a stage idles, if all actions took as long.
 * It ignores the table's own actions. */
bt_status bt_pipeline_bubble(const bt_pipeline_table *like, double *bubble, bt_error *err);

#endif
