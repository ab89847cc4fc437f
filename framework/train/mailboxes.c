#include "train/mailboxes.h"

#include <stdlib.h>

#include "base/activity.h"
#include "runtime/streams.h"

bt_status bt_mailboxes_open(bt_mailboxes *mailboxes, bt_error *err)
{
    const bt_plan *plan = mailboxes->plan;
    if (!(mailboxes->items = calloc((size_t)plan->mailboxes + 1, sizeof *mailboxes->items)))
        return BT_OUT_OF_MEMORY(err);
    for (int i = 0; i < plan->mailboxes; i++)
        BT_TRY(err, bt_device_allocate(mailboxes->device, bt_plan_mailbox_bytes(plan),
                                       &mailboxes->items[i].memory, err));
    return BT_OK;
}

void bt_mailboxes_release(bt_mailboxes *mailboxes)
{
    for (const struct bt_mailbox *box = mailboxes->items; box && box->memory; box++) {
        bt_device_free(mailboxes->device, box->memory);
        if (box->used)
            mailboxes->device->backend->mark_free(box->used);
    }
    free(mailboxes->items);
    *mailboxes = (bt_mailboxes){0};
}

static void *transfer_stream(const bt_mailboxes *m)
{
    return bt_comm_stream(m->device, m->groups, BT_STREAM_PIPELINE);
}

static bt_fault await_use(const bt_mailboxes *m, int mailbox, void *stream)
{
    void *used = m->items[mailbox].used;
    return used ? m->device->backend->await(stream, used) : NULL;
}

static bt_fault record_use(const bt_mailboxes *m, int mailbox, void *stream)
{
    return transfer_stream(m) ? m->device->backend->signal(stream, &m->items[mailbox].used) : NULL;
}

bt_fault bt_mailboxes_transfer(const bt_mailboxes *mailboxes, const bt_pipeline_slot *slot)
{
    const bt_mailboxes *m = mailboxes;
    if (slot->send_recv_count == 0)
        return NULL;
    bt_launch launch = m->device->launch;
    launch.stream = transfer_stream(m) ? transfer_stream(m) : launch.stream;
    bt_transfer transfers[BT_TRANSFERS_MAX];
    bt_fault fault = NULL;
    for (int i = 0; i < slot->send_recv_count && !fault; i++) {
        const bt_send_recv *each = &slot->send_recvs[i];
        transfers[i] = (bt_transfer){each->stage, each->sends, m->items[each->mailbox].memory,
                                     bt_type_bytes(&m->plan->boundaries[each->of_gradient])};
        fault = await_use(m, each->mailbox, launch.stream);
    }
    bt_activity_note("exchanging with the neighbouring stages");
    if (!fault)
        fault = BT_COLLECTIVE(m->groups, send_recv, BT_AXIS_PIPELINE, &launch, transfers,
                              slot->send_recv_count);
    for (int i = 0; i < slot->send_recv_count && !fault; i++)
        fault = record_use(m, slot->send_recvs[i].mailbox, launch.stream);
    return fault;
}

static bt_fault copy(const bt_mailboxes *m, int mailbox, const bt_tensor *tensor, bool puts)
{
    if (mailbox == BT_NO_MAILBOX)
        return NULL;
    const bt_launch *launch = &m->device->launch;
    const bt_copy_args take = {1, bt_type_bytes(&tensor->type), m->items[mailbox].memory,
                               .to = tensor->data};
    const bt_copy_args args = puts ? bt_copy_reversed(take) : take;
    bt_fault fault = await_use(m, mailbox, launch->stream);
    if (!fault)
        fault = m->device->backend->kernels.copy(&args, launch);
    return fault ? fault : record_use(m, mailbox, launch->stream);
}

bt_fault bt_mailbox_take(const bt_mailboxes *mailboxes, int mailbox, const bt_tensor *into)
{
    return copy(mailboxes, mailbox, into, false);
}

bt_fault bt_mailbox_put(const bt_mailboxes *mailboxes, int mailbox, const bt_tensor *from)
{
    return copy(mailboxes, mailbox, from, true);
}

bt_fault bt_mailboxes_join(const bt_mailboxes *mailboxes)
{
    bt_fault fault = NULL;
    for (int i = 0; i < mailboxes->plan->mailboxes && !fault; i++)
        fault = await_use(mailboxes, i, mailboxes->device->launch.stream);
    return fault;
}
