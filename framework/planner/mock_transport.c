#include "planner/mock_transport.h"

#include <math.h>

#include "ops/collective.h"
#include "ops/dispatch.h"

double bt_message_seconds(const bt_network *network, const bt_mesh *mesh, bt_message_kind kind,
                          bt_axis axis, double sent)
{
    enum { SMS_FOR_NVLINK = 16 };
    const int sms = bt_mesh_sms(mesh, axis);
    const double seconds = bt_collective_seconds(network, kind, axis, sent);
    return sms > 0 && sms < SMS_FOR_NVLINK
               ? fmax(seconds, sent * SMS_FOR_NVLINK / sms / network->groups[axis].link_rate)
               : seconds;
}

/* With ring collectives. */
static double bytes_sent(const bt_message *message, const bt_mesh *mesh)
{
    const double size = bt_mesh_size(mesh, message->axis), bytes = (double)message->bytes;
    if (message->kind == BT_SEND || message->kind == BT_RECEIVE)
        return message->kind == BT_SEND && message->peer != bt_mesh_index(mesh, message->axis)
                   ? bytes
                   : 0;
    return message->kind == BT_ALL_REDUCE ? 2 * (size - 1) / size * bytes : (size - 1) * bytes;
}

static size_t size_of(const struct bt_mock_comm *comm)
{
    return (size_t)bt_mesh_size(&comm->mock->groups.mesh, comm->axis);
}

/* A group's collectives last as long as one of all their bytes. */
static double seconds_of(bt_mock_transport *mock, const bt_message *message, double sent)
{
    const bt_mesh *mesh = &mock->groups.mesh;
    const double before = mock->open_groups ? mock->sent_in_group : 0;
    mock->sent_in_group = before + sent;
    return bt_message_seconds(mock->network, mesh, message->kind, message->axis, before + sent) -
           (before > 0
                ? bt_message_seconds(mock->network, mesh, message->kind, message->axis, before)
                : 0);
}

static bt_fault record(const struct bt_mock_comm *comm, bt_message *message, double *sent)
{
    message->axis = comm->axis;
    comm->mock->sent[bt_axis_parent(comm->axis)] += *sent =
        bytes_sent(message, &comm->mock->groups.mesh);
    return BT_PUSH(comm->mock->messages, *message) ? NULL : "out of memory";
}

static bt_fault perform(void *opaque, const bt_launch *launch, bt_message message,
                        bt_mock_call call)
{
    const struct bt_mock_comm *comm = opaque;
    const bt_fault fault = record(comm, &message, &call.sent);
    call.axis = comm->axis;
    call.seconds = seconds_of(comm->mock, &message, call.sent);
    return fault ? fault : comm->mock->spend(comm->mock->context, launch, &call);
}

static bt_mock_call moving(const void *from, size_t from_bytes, void *to, size_t to_bytes)
{
    return (bt_mock_call){.from = from, from_bytes, to, to_bytes};
}

static bt_fault all_reduce(void *comm, const bt_launch *launch, bt_real type, const void *part,
                           void *sum, int64_t count)
{
    const size_t bytes = (size_t)count * bt_real_bytes(type);
    return perform(comm, launch, (bt_message){BT_ALL_REDUCE, .bytes = bytes},
                   moving(part, bytes, sum, bytes));
}

static bt_fault reduce_scatter(void *comm, const bt_launch *launch, bt_real type, const void *parts,
                               void *sum, int64_t count)
{
    const size_t bytes = (size_t)count * bt_real_bytes(type);
    return perform(comm, launch, (bt_message){BT_REDUCE_SCATTER, .bytes = bytes},
                   moving(parts, bytes * size_of(comm), sum, bytes));
}

static bt_fault all_gather(void *comm, const bt_launch *launch, const void *part, void *parts,
                           size_t bytes)
{
    return perform(comm, launch, (bt_message){BT_ALL_GATHER, .bytes = bytes},
                   moving(part, bytes, parts, bytes * size_of(comm)));
}

static bt_fault all_to_all(void *comm, const bt_launch *launch, const void *outgoing,
                           void *incoming, size_t bytes)
{
    const size_t all = bytes * size_of(comm);
    return perform(comm, launch, (bt_message){BT_ALL_TO_ALL, .bytes = bytes},
                   moving(outgoing, all, incoming, all));
}

/* The two directions do not slow each other. */
static bt_fault send_recv(void *opaque, const bt_launch *launch, const bt_transfer *transfers,
                          int count)
{
    const struct bt_mock_comm *comm = opaque;
    bt_mock_transport *mock = comm->mock;
    bt_mock_call call = {.axis = comm->axis};
    double received = 0;
    for (const bt_transfer *t = transfers; t < transfers + count; t++) {
        bt_message message = {t->sends ? BT_SEND : BT_RECEIVE, .bytes = t->bytes, .peer = t->peer,
                              .with_next = t + 1 < transfers + count};
        double sent;
        const bt_fault fault = record(comm, &message, &sent);
        if (fault)
            return fault;
        call.sent += sent;
        received += t->sends ? 0 : (double)t->bytes;
        if (t->sends)
            call.from = t->data, call.from_bytes = t->bytes;
        else
            call.to = t->data, call.to_bytes = t->bytes;
    }
    call.sent = fmax(call.sent, received);
    call.seconds =
        bt_message_seconds(mock->network, &mock->groups.mesh, BT_SEND, comm->axis, call.sent);
    return mock->spend(mock->context, launch, &call);
}

/* Traffic is counted for the mean rank, and timed for the busiest. */
static bt_fault exchange_rows(const struct bt_mock_comm *comm, const bt_call *call)
{
    const bt_mock_transport *mock = comm->mock;
    const bt_dispatch_hop hop = bt_hop_of(call->node);
    const bt_expected_rows busiest = bt_hop_expected_rows(hop, BT_BUSIEST_EXPERT_LOAD);
    const double row = bt_exchange_row_bytes(call->node), others = (double)size_of(comm) - 1;
    bt_message message = {BT_ALL_TO_ALL,
                          .bytes = (size_t)(bt_hop_expected_rows(hop, 1).remote * row / others)};
    const size_t rows = (size_t)fmin(1.05 * busiest.all + 16, (double)bt_size(call, 's'));
    bt_mock_call spent = moving(call->in[0], (size_t)BT_MAX(hop.tokens / 2, 1) * (size_t)row,
                                call->out[0], rows * (size_t)row);
    const bt_fault fault = record(comm, &message, &spent.sent);
    /* The network's model spreads the bytes over all peers, but this hop has none in its own node.
     */
    const double spread =
        hop.group.hop == BT_HOP_TO_NODES ? others / (hop.group.ranks - hop.group.node_ranks) : 1;
    spent.axis = comm->axis;
    spent.sent = busiest.remote * row;
    spent.seconds = bt_message_seconds(mock->network, &mock->groups.mesh, BT_ALL_TO_ALL, comm->axis,
                                       spread * spent.sent);
    return fault ? fault : mock->spend(mock->context, &call->launch, &spent);
}

bt_fault bt_mock_transport_run(bt_mock_transport *mock, const bt_call *call)
{
    const bt_op *op = call->node->op;
    if (op != &bt_op_all_to_all_rows && op != &bt_op_exchange_counts)
        return op->run(call);
    struct bt_mock_comm *comm = &mock->comms[call->node->attributes[BT_COLLECTIVE_AXIS].integer];
    /* The deadlock check covers the steps in which a conditional exchange does take place. */
    if (bt_node_is_conditional(call->node))
        return record(comm, &(bt_message){.kind = BT_ALL_TO_ALL}, &(double){0});
    bt_collective_begin(comm->axis, &call->launch);
    return bt_collective_end(comm->axis, &call->launch,
                             op == &bt_op_all_to_all_rows
                                 ? exchange_rows(comm, call)
                                 : all_to_all(comm, &call->launch, call->in[0],
                                              call->launch.workspace, sizeof(int32_t)));
}

static bt_fault group_begin(void *opaque)
{
    bt_mock_transport *mock = ((struct bt_mock_comm *)opaque)->mock;
    if (mock->open_groups++ == 0)
        mock->sent_in_group = 0;
    return NULL;
}

static bt_fault group_end(void *opaque)
{
    ((struct bt_mock_comm *)opaque)->mock->open_groups--;
    return NULL;
}

static const bt_transport transport = {
    .name = "the planner",
    .all_reduce = all_reduce,
    .reduce_scatter = reduce_scatter,
    .all_gather = all_gather,
    .all_to_all = all_to_all,
    .send_recv = send_recv,
    .group_begin = group_begin,
    .group_end = group_end,
};

void bt_mock_transport_init(bt_mock_transport *mock, bt_mesh mesh)
{
    mock->groups = (bt_groups){mesh, .transport = &transport};
    for (bt_axis axis = 0; axis < BT_AXIS_COUNT; axis++) {
        mock->comms[axis] = (struct bt_mock_comm){axis, mock};
        mock->groups.comms[axis] = &mock->comms[axis];
    }
}
