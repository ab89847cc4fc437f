/* A mock device and transport, on which a step runs and nothing is computed or sent. What a plan
 * says of memory and traffic is thus what the real code asks for. */
#ifndef BT_PLANNER_MOCK_DEVICE_H
#define BT_PLANNER_MOCK_DEVICE_H

#include "base/array.h"
#include "comm/group.h"
#include "device/backend.h"

/* A back end whose allocations are only addresses. */
bt_backend bt_mock_backend(bt_target target);

typedef enum {
    BT_ALL_REDUCE,
    BT_REDUCE_SCATTER,
    BT_ALL_GATHER,
    BT_ALL_TO_ALL,
    BT_SEND,
    BT_RECEIVE,
} bt_message_kind;

typedef struct {
    bt_message_kind kind;
    bt_axis axis;
    size_t bytes;   /* of one rank's part */
    int peer;       /* of a send or a receive, by its index along the axis */
    bool with_next; /* it is grouped with the next message */
} bt_message;

typedef BT_ARRAY(bt_message) bt_messages;

typedef struct {
    bt_groups groups;
    struct bt_mock_comm {
        bt_axis axis;
        bt_messages *messages;
    } comms[BT_AXIS_COUNT];
} bt_mock_groups;

/* Mock communicators, which record each call in `messages`. The struct must not be moved. */
void bt_mock_groups_init(bt_mock_groups *mock, bt_mesh mesh, bt_messages *messages);

/* The bytes that a rank sends for the message, assuming ring collectives. */
double bt_message_bytes_sent(const bt_message *message, const bt_mesh *mesh);

#endif
