/* A rank's calls of its transport, as the planner records them. */
#ifndef BT_PLANNER_MESSAGES_H
#define BT_PLANNER_MESSAGES_H

#include "base/array.h"
#include "comm/group.h"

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
    size_t bytes;   /* of one rank's part; where the parts differ, their mean */
    int peer;       /* of a send or a receive, by its index along the axis */
    bool with_next; /* it is grouped with the next message */
} bt_message;

typedef BT_ARRAY(bt_message) bt_messages;

/* The deadlock check: matches all ranks' messages, with every call blocking until its partners have
 * made theirs. Fails, naming a rank, if partners disagree or would deadlock. */
bt_status bt_check_messages(bt_mesh mesh, const bt_messages *by_rank, bt_error *err);

#endif
