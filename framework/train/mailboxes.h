/* A pipeline stage's mailboxes. Tensors travel between them on a stream of their own, while the
 * stage computes. */
#ifndef BT_TRAIN_MAILBOXES_H
#define BT_TRAIN_MAILBOXES_H

#include "train/plan.h"

/* Initialise the first three members, which are borrowed, and release it whether or not it
 * opened. */
typedef struct {
    const bt_plan *plan;
    bt_device *device;
    const bt_groups *groups;
    struct bt_mailbox {
        void *memory;
        void *used; /* an event after its last use, on either stream */
    } * items;
} bt_mailboxes;

bt_status bt_mailboxes_open(bt_mailboxes *mailboxes, bt_error *err);
void bt_mailboxes_release(bt_mailboxes *mailboxes);

/* Starts the slot's sends and receives. */
bt_fault bt_mailboxes_transfer(const bt_mailboxes *mailboxes, const bt_pipeline_slot *slot);

/* These copy on the compute stream, once the mailbox's last transfer has ended. They do nothing for
 * BT_NO_MAILBOX. */
bt_fault bt_mailbox_take(const bt_mailboxes *mailboxes, int mailbox, const bt_tensor *into);
bt_fault bt_mailbox_put(const bt_mailboxes *mailboxes, int mailbox, const bt_tensor *from);

/* Has the compute stream wait for every transfer. */
bt_fault bt_mailboxes_join(const bt_mailboxes *mailboxes);

#endif
