/* A pipeline stage's P2P buffers. Tensors travel between them on a stream of their own, while the
 * stage computes. */
#ifndef BT_TRAIN_P2P_BUFFERS_H
#define BT_TRAIN_P2P_BUFFERS_H

#include "train/plan.h"

/* Initialise the first three members, which are borrowed, and release it whether or not it
 * opened. */
typedef struct {
    const bt_plan *plan;
    bt_device *device;
    const bt_groups *groups;
    struct bt_p2p_buffer {
        void *memory;
        void *used; /* an event after its last use, on either stream */
    } * items;
} bt_p2p_buffers;

bt_status bt_p2p_buffers_open(bt_p2p_buffers *p2p_buffers, bt_error *err);
void bt_p2p_buffers_release(bt_p2p_buffers *p2p_buffers);

/* Starts the slot's sends and receives. */
bt_fault bt_p2p_buffers_transfer(const bt_p2p_buffers *p2p_buffers, const bt_pipeline_slot *slot);

/* These copy on the compute stream, once the P2P buffer's last transfer has ended. They do nothing
 * for BT_NO_P2P_BUFFER. */
bt_fault bt_p2p_buffer_take(const bt_p2p_buffers *p2p_buffers, int p2p_buffer,
                            const bt_tensor *into);
bt_fault bt_p2p_buffer_put(const bt_p2p_buffers *p2p_buffers, int p2p_buffer,
                           const bt_tensor *from);

/* Has the compute stream wait for every transfer. */
bt_fault bt_p2p_buffers_join(const bt_p2p_buffers *p2p_buffers);

#endif
