#include "train/p2p_buffers.h"

#include <stdlib.h>

#include "base/activity.h"
#include "passes/parallel.h"
#include "runtime/streams.h"

bt_status bt_p2p_buffers_open(bt_p2p_buffers *p2p_buffers, bt_error *err)
{
    const bt_plan *plan = p2p_buffers->plan;
    if (!(p2p_buffers->items = calloc((size_t)plan->p2p_buffers + 1, sizeof *p2p_buffers->items)))
        return BT_OUT_OF_MEMORY(err);
    for (int i = 0; i < plan->p2p_buffers; i++)
        BT_TRY(err, bt_device_allocate(p2p_buffers->device, bt_plan_p2p_buffer_bytes(plan),
                                       &p2p_buffers->items[i].memory, err));
    return BT_OK;
}

void bt_p2p_buffers_release(bt_p2p_buffers *p2p_buffers)
{
    for (const struct bt_p2p_buffer *each = p2p_buffers->items; each && each->memory; each++) {
        bt_device_free(p2p_buffers->device, each->memory);
        if (each->used)
            p2p_buffers->device->backend->mark_free(each->used);
    }
    free(p2p_buffers->items);
    *p2p_buffers = (bt_p2p_buffers){0};
}

static void *transfer_stream(const bt_p2p_buffers *m)
{
    return bt_comm_stream(m->device, m->groups, BT_STREAM_PIPELINE);
}

static bt_fault await_use(const bt_p2p_buffers *m, int p2p_buffer, void *stream)
{
    void *used = m->items[p2p_buffer].used;
    return used ? m->device->backend->await(stream, used) : NULL;
}

static bt_fault record_use(const bt_p2p_buffers *m, int p2p_buffer, void *stream)
{
    return transfer_stream(m) ? m->device->backend->signal(stream, &m->items[p2p_buffer].used)
                              : NULL;
}

/* No gradient goes to the chunks before the first that trains anything. A stage of only those does
 * not know a gradient's size, so both ends keep their turn with a scalar. */
static size_t transfer_bytes(const bt_plan *plan, const bt_send_recv *transfer)
{
    if (!transfer->of_gradient)
        return bt_type_bytes(&plan->boundaries[0]);
    const bt_graph_io *gradient = bt_graph_io_find(
        plan->work[BT_TRAIN].chunks[transfer->virtual_stage]->graph,
        bt_boundary_name(transfer->sends ? BT_GRADIENT_OUT : BT_GRADIENT_IN), BT_IO_BOUNDARY);
    return gradient ? bt_type_bytes(&plan->boundaries[1]) : sizeof(float);
}

bt_fault bt_p2p_buffers_transfer(const bt_p2p_buffers *p2p_buffers, const bt_pipeline_slot *slot)
{
    const bt_p2p_buffers *m = p2p_buffers;
    if (slot->send_recv_count == 0)
        return NULL;
    bt_launch launch = m->device->launch;
    launch.stream = transfer_stream(m) ? transfer_stream(m) : launch.stream;
    bt_transfer transfers[BT_TRANSFERS_MAX];
    bt_fault fault = NULL;
    for (int i = 0; i < slot->send_recv_count && !fault; i++) {
        const bt_send_recv *each = &slot->send_recvs[i];
        transfers[i] = (bt_transfer){each->stage, each->sends, m->items[each->p2p_buffer].memory,
                                     transfer_bytes(m->plan, each)};
        fault = await_use(m, each->p2p_buffer, launch.stream);
    }
    bt_activity_note("exchanging with the neighbouring stages");
    if (!fault)
        fault = BT_COLLECTIVE(m->groups, send_recv, BT_AXIS_PIPELINE, &launch, transfers,
                              slot->send_recv_count);
    for (int i = 0; i < slot->send_recv_count && !fault; i++)
        fault = record_use(m, slot->send_recvs[i].p2p_buffer, launch.stream);
    return fault;
}

static bt_fault copy(const bt_p2p_buffers *m, int p2p_buffer, const bt_tensor *tensor, bool puts)
{
    if (p2p_buffer == BT_NO_P2P_BUFFER)
        return NULL;
    const bt_launch *launch = &m->device->launch;
    const bt_copy_args take = {1, bt_type_bytes(&tensor->type), m->items[p2p_buffer].memory,
                               .to = tensor->data};
    const bt_copy_args args = puts ? bt_copy_reversed(take) : take;
    bt_fault fault = await_use(m, p2p_buffer, launch->stream);
    if (!fault)
        fault = m->device->backend->kernels.copy(&args, launch);
    return fault ? fault : record_use(m, p2p_buffer, launch->stream);
}

bt_fault bt_p2p_buffer_take(const bt_p2p_buffers *p2p_buffers, int p2p_buffer,
                            const bt_tensor *into)
{
    return copy(p2p_buffers, p2p_buffer, into, false);
}

bt_fault bt_p2p_buffer_put(const bt_p2p_buffers *p2p_buffers, int p2p_buffer, const bt_tensor *from)
{
    return copy(p2p_buffers, p2p_buffer, from, true);
}

bt_fault bt_p2p_buffers_join(const bt_p2p_buffers *p2p_buffers)
{
    bt_fault fault = NULL;
    for (int i = 0; i < p2p_buffers->plan->p2p_buffers && !fault; i++)
        fault = await_use(p2p_buffers, i, p2p_buffers->device->launch.stream);
    return fault;
}
