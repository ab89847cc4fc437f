/* The deadlock check. Messages are only ever completed, never withdrawn, so the order in which
 * ranks are tried cannot matter: if all finish here, they finish under any timing. */
#include <stdlib.h>

#include "graph/op.h"
#include "planner/messages.h"

/* A rank is blocked in a call: one collective, or a group of sends and receives. */
typedef struct {
    const bt_message *call, *end;
    unsigned done; /* a bit for each of the call's transfers that has completed */
} rank_state;

typedef struct {
    bt_mesh mesh;
    rank_state *ranks;
} deadlock_check;

static int call_length(const rank_state *r)
{
    int length = 0;
    while (r->call + length < r->end && r->call[length++].with_next)
        continue;
    return length;
}

static void complete(rank_state *r, int index)
{
    int length = call_length(r);
    r->done |= BT_BIT(index);
    if (r->done == BT_BIT(length) - 1) {
        r->call += length;
        r->done = 0;
    }
}

static rank_state *partner(const deadlock_check *p, int rank, bt_axis axis, int index)
{
    bt_mesh mesh = p->mesh;
    mesh.rank = rank;
    return &p->ranks[bt_mesh_rank_at(&mesh, axis, index)];
}

static bool try_collective(const deadlock_check *p, const bt_mesh *own)
{
    const bt_message message = *p->ranks[own->rank].call;
    int size = bt_mesh_size(own, message.axis);
    for (int index = 0; index < size; index++) {
        const rank_state *other = partner(p, own->rank, message.axis, index);
        if (other->call == other->end || other->call->axis != message.axis ||
            other->call->kind != message.kind || other->call->bytes != message.bytes)
            return false;
    }
    for (int index = 0; index < size; index++)
        complete(partner(p, own->rank, message.axis, index), 0);
    return true;
}

static bool try_send(const deadlock_check *p, const bt_mesh *own, int index)
{
    rank_state *sender = &p->ranks[own->rank];
    const bt_message *send = &sender->call[index];
    rank_state *receiver = partner(p, own->rank, send->axis, send->peer);
    for (int i = 0; i < call_length(receiver); i++) {
        const bt_message *receive = &receiver->call[i];
        if (!(receiver->done & BT_BIT(i)) && receive->kind == BT_RECEIVE &&
            receive->axis == send->axis && receive->peer == bt_mesh_index(own, send->axis) &&
            receive->bytes == send->bytes) {
            complete(sender, index);
            complete(receiver, i);
            return true;
        }
    }
    return false;
}

/* A collective is tried from its group's first rank, and a transfer from its sender. */
static bool advance(const deadlock_check *p, int rank)
{
    bt_mesh own = p->mesh;
    own.rank = rank;
    const rank_state *r = &p->ranks[rank];
    for (int i = 0; i < call_length(r); i++) {
        if (r->call[i].kind < BT_SEND)
            return bt_mesh_index(&own, r->call->axis) == 0 && try_collective(p, &own);
        if (r->call[i].kind == BT_SEND && !(r->done & BT_BIT(i)) && try_send(p, &own, i))
            return true;
    }
    return false;
}

bt_status bt_check_messages(bt_mesh mesh, const bt_messages *by_rank, bt_error *err)
{
    int ranks = bt_mesh_ranks(&mesh);
    deadlock_check p = {mesh, calloc((size_t)ranks, sizeof *p.ranks)};
    if (!p.ranks)
        return BT_OUT_OF_MEMORY(err);
    for (int rank = 0; rank < ranks; rank++)
        if (by_rank[rank].count > 0)
            p.ranks[rank] =
                (rank_state){by_rank[rank].items, .end = by_rank[rank].items + by_rank[rank].count};

    for (bool moved = true; moved;) {
        moved = false;
        for (int rank = 0; rank < ranks; rank++)
            while (advance(&p, rank))
                moved = true;
    }
    bt_status status = BT_OK;
    for (int rank = 0; rank < ranks && status == BT_OK; rank++) {
        const bt_message *stuck = p.ranks[rank].call;
        if (stuck != p.ranks[rank].end)
            status =
                BT_FAIL(err, BT_FAILED,
                        "rank %d would deadlock at its message %td, of %zu bytes along the %s axis",
                        rank, stuck - by_rank[rank].items, stuck->bytes, bt_axis_name(stuck->axis));
    }
    free(p.ranks);
    return status;
}
