#include "planner/mock_device.h"

#include <stdio.h>

#define BT_KERNEL(name)                                                                            \
    static bt_fault skip_##name(const bt_##name##_args *args, const bt_launch *launch)             \
    {                                                                                              \
        (void)args, (void)launch;                                                                  \
        return NULL;                                                                               \
    }
#include "kernels/kernels.def"
#undef BT_KERNEL

static bt_fault describe(int index, bt_device_info *info)
{
    (void)index;
    snprintf(info->name, sizeof info->name, "the planner's device");
    return NULL;
}

static bt_fault open_device(int index, bt_launch *launch)
{
    (void)index;
    launch->workers = 1;
    return NULL;
}

static void close_device(bt_launch *launch)
{
    (void)launch;
}

/* The allocator tells segments apart by their addresses. */
static void *allocate(size_t bytes)
{
    static _Atomic uintptr_t next = 1 << 20;
    const uintptr_t size = (uintptr_t)bt_round_up((int64_t)bytes, 256);
    /* NOLINTNEXTLINE(performance-no-int-to-ptr): nothing is ever read there. */
    return (void *)((next += size) - size);
}

static void release(void *memory)
{
    (void)memory;
}

static bt_fault skip_upload(const bt_launch *launch, void *memory, const void *host, size_t bytes)
{
    (void)launch, (void)memory, (void)host, (void)bytes;
    return NULL;
}

static bt_fault skip_clear(const bt_launch *launch, void *memory, size_t bytes)
{
    return skip_upload(launch, memory, NULL, bytes);
}

bt_backend bt_mock_backend(bt_target target)
{
    return (bt_backend){
        .target = target,
#define BT_KERNEL(name) .kernels.name = skip_##name,
#include "kernels/kernels.def"
#undef BT_KERNEL
        .describe = describe,
        .open = open_device,
        .close = close_device,
        .allocate = allocate,
        .release = release,
        .upload = skip_upload,
        .clear = skip_clear,
    };
}

static bt_fault note(void *opaque, bt_message message)
{
    const struct bt_mock_comm *comm = opaque;
    message.axis = comm->axis;
    return BT_PUSH(*comm->messages, message) ? NULL : "out of memory";
}

static bt_fault all_reduce(void *comm, const bt_launch *launch, bt_real type, const void *part,
                           void *sum, int64_t count)
{
    (void)launch, (void)part, (void)sum;
    return note(comm, (bt_message){BT_ALL_REDUCE, .bytes = (size_t)count * bt_real_bytes(type)});
}

static bt_fault reduce_scatter(void *comm, const bt_launch *launch, bt_real type, const void *parts,
                               void *sum, int64_t count)
{
    (void)launch, (void)parts, (void)sum;
    return note(comm,
                (bt_message){BT_REDUCE_SCATTER, .bytes = (size_t)count * bt_real_bytes(type)});
}

static bt_fault all_gather(void *comm, const bt_launch *launch, const void *part, void *parts,
                           size_t bytes)
{
    (void)launch, (void)part, (void)parts;
    return note(comm, (bt_message){BT_ALL_GATHER, .bytes = bytes});
}

static bt_fault all_to_all(void *comm, const bt_launch *launch, const void *outgoing,
                           void *incoming, size_t bytes)
{
    (void)launch, (void)outgoing, (void)incoming;
    return note(comm, (bt_message){BT_ALL_TO_ALL, .bytes = bytes});
}

static bt_fault send_recv(void *comm, const bt_launch *launch, const bt_transfer *transfers,
                          int count)
{
    (void)launch;
    bt_fault fault = NULL;
    for (const bt_transfer *t = transfers; t < transfers + count && !fault; t++)
        fault = note(comm, (bt_message){t->sends ? BT_SEND : BT_RECEIVE, .bytes = t->bytes,
                                        .peer = t->peer, .with_next = t + 1 < transfers + count});
    return fault;
}

static const bt_transport recorder = {
    .name = "the planner",
    .all_reduce = all_reduce,
    .reduce_scatter = reduce_scatter,
    .all_gather = all_gather,
    .all_to_all = all_to_all,
    .send_recv = send_recv,
};

void bt_mock_groups_init(bt_mock_groups *mock, bt_mesh mesh, bt_messages *messages)
{
    mock->groups = (bt_groups){mesh, .transport = &recorder};
    for (bt_axis axis = 0; axis < BT_AXIS_COUNT; axis++) {
        mock->comms[axis] = (struct bt_mock_comm){axis, messages};
        mock->groups.comms[axis] = &mock->comms[axis];
    }
}

double bt_message_bytes_sent(const bt_message *message, const bt_mesh *mesh)
{
    double size = bt_mesh_size(mesh, message->axis), bytes = (double)message->bytes;
    if (message->kind == BT_SEND || message->kind == BT_RECEIVE)
        return message->kind == BT_SEND ? bytes : 0;
    return message->kind == BT_ALL_REDUCE ? 2 * (size - 1) / size * bytes : (size - 1) * bytes;
}
