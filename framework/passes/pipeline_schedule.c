/* One stage's schedule: its actions and transfers, with a stash and P2P buffers for each. */
#include "passes/pipeline_schedule.h"

#include <stdlib.h>

enum { BUSY = INT32_MAX };

typedef struct {
    const bt_pipeline_table *table;
    int stage;
    int32_t now;
    bt_pipeline_schedule *out;
    BT_ARRAY(int32_t) p2p_buffer_free_from;
    BT_ARRAY(bool) stash_is_busy;
    struct holdings {
        int stash, recv_buffer;
    } * holdings; /* by virtual stage and micro-batch */
    bool failed;
} assigning;

static struct holdings *holdings_of(const assigning *a, int chunk, int32_t micro_batch)
{
    const int virtual_stage = chunk / a->table->mesh.sizes[BT_AXIS_PIPELINE];
    return &a->holdings[virtual_stage * a->table->micro_batches + micro_batch];
}

static int take_p2p_buffer(assigning *a)
{
    size_t p2p_buffer = 0;
    while (p2p_buffer < a->p2p_buffer_free_from.count &&
           a->p2p_buffer_free_from.items[p2p_buffer] > a->now)
        p2p_buffer++;
    if (p2p_buffer == a->p2p_buffer_free_from.count)
        a->failed |= !BT_PUSH(a->p2p_buffer_free_from, BUSY);
    else
        a->p2p_buffer_free_from.items[p2p_buffer] = BUSY;
    return a->failed ? BT_NO_P2P_BUFFER : (int)p2p_buffer;
}

/* It rests for a slot, so that its next user seldom waits for its last. */
static void free_p2p_buffer(const assigning *a, int p2p_buffer)
{
    if (p2p_buffer != BT_NO_P2P_BUFFER)
        a->p2p_buffer_free_from.items[p2p_buffer] = a->now + 1;
}

/* Under ZB-V a stash serves one virtual stage, and so is no larger than that one needs. */
static int take_stash(assigning *a, unsigned user)
{
    size_t stash = 0;
    while (stash < a->stash_is_busy.count &&
           (a->stash_is_busy.items[stash] || (a->table->mesh.zero_bubble && a->table->trains &&
                                              a->out->stashes.items[stash] != user)))
        stash++;
    if (stash == a->stash_is_busy.count)
        a->failed |= !BT_PUSH(a->out->stashes, 0) || !BT_PUSH(a->stash_is_busy, false);
    if (a->failed)
        return 0;
    a->stash_is_busy.items[stash] = true;
    a->out->stashes.items[stash] |= user;
    return (int)stash;
}

/* Lists the transfers of what the stages made in the slot before. */
static void add_transfers(assigning *a, const bt_action *earlier, bt_pipeline_slot *slot)
{
    const bt_mesh *mesh = &a->table->mesh;
    for (int sender = 0; sender < mesh->sizes[BT_AXIS_PIPELINE]; sender++) {
        const int chunk = bt_action_target(a->table, sender, earlier[sender]);
        const int receiver = chunk == BT_NO_CHUNK ? sender : bt_mesh_stage_of_chunk(mesh, chunk);
        if (receiver == sender || (sender != a->stage && receiver != a->stage))
            continue;
        const bool sends = sender == a->stage;
        const int p2p_buffer =
            sends ? a->out->slots.items[a->now - 1].send_buffer : take_p2p_buffer(a);
        if (sends)
            free_p2p_buffer(a, p2p_buffer);
        else
            holdings_of(a, chunk, earlier[sender].micro_batch)->recv_buffer = p2p_buffer;
        slot->send_recvs[slot->send_recv_count++] = (bt_send_recv){
            sends, earlier[sender].segment == BT_SEGMENT_BACKWARD, sends ? receiver : sender,
            p2p_buffer,
            sends ? earlier[sender].virtual_stage : chunk / mesh->sizes[BT_AXIS_PIPELINE]};
    }
}

static void add_action(assigning *a, bt_pipeline_slot *slot)
{
    const bt_pipeline_table *table = a->table;
    const bt_action action = slot->action;
    struct holdings *own = holdings_of(
        a, bt_mesh_chunk(&table->mesh, a->stage, action.virtual_stage), action.micro_batch);
    if (action.segment == BT_SEGMENT_FORWARD)
        own->stash = take_stash(a, BT_BIT(action.virtual_stage));
    slot->stash = own->stash;
    if (!a->failed &&
        action.segment ==
            (table->trains ? BT_SEGMENT_BACKWARD + table->mesh.zero_bubble : BT_SEGMENT_FORWARD))
        a->stash_is_busy.items[own->stash] = false;
    if (bt_action_source(table, a->stage, action) != BT_NO_CHUNK)
        free_p2p_buffer(a, slot->recv_buffer = own->recv_buffer);
    const int target = bt_action_target(table, a->stage, action);
    if (target == BT_NO_CHUNK)
        return;
    slot->send_buffer = take_p2p_buffer(a);
    if (bt_mesh_stage_of_chunk(&table->mesh, target) == a->stage)
        holdings_of(a, target, action.micro_batch)->recv_buffer = slot->send_buffer;
}

bt_status bt_pipeline_schedule_create(const bt_pipeline_table *table, int stage,
                                      bt_pipeline_schedule *out, bt_error *err)
{
    *out = (bt_pipeline_schedule){0};
    const size_t stages = (size_t)table->mesh.sizes[BT_AXIS_PIPELINE];
    assigning a = {table, stage, .out = out};
    a.holdings =
        calloc((size_t)(table->mesh.interleave * table->micro_batches), sizeof *a.holdings);
    for (a.failed = !a.holdings; !a.failed && (size_t)a.now * stages < table->actions.count;
         a.now++) {
        const bt_action *actions = table->actions.items + (size_t)a.now * stages;
        bt_pipeline_slot slot = {.action = actions[a.stage],
                                 .recv_buffer = BT_NO_P2P_BUFFER,
                                 .send_buffer = BT_NO_P2P_BUFFER};
        if (a.now > 0)
            add_transfers(&a, actions - stages, &slot);
        if (slot.action.works && !a.failed)
            add_action(&a, &slot);
        a.failed |= !BT_PUSH(out->slots, slot);
    }
    out->p2p_buffers = (int)a.p2p_buffer_free_from.count;
    free(a.holdings);
    free(a.p2p_buffer_free_from.items);
    free(a.stash_is_busy.items);
    return a.failed ? BT_OUT_OF_MEMORY(err) : BT_OK;
}

void bt_pipeline_schedule_release(bt_pipeline_schedule *schedule)
{
    free(schedule->slots.items);
    free(schedule->stashes.items);
    *schedule = (bt_pipeline_schedule){0};
}

bt_status bt_pipeline_bubble(const bt_pipeline_table *like, double *bubble, bt_error *err)
{
    bt_pipeline_table table = {like->mesh, like->micro_batches, true,
                               .spared_stashes = like->spared_stashes};
    const bt_status status = bt_pipeline_table_fill(&table, err);
    double idle = 0;
    BT_EACH(action, table.actions)
        idle += !action->works;
    *bubble = idle / (double)BT_MAX(table.actions.count, 1);
    free(table.actions.items);
    return status;
}
