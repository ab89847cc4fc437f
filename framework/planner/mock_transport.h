/* A transport that sends nothing. It records each call, and says how long the network would take.
 * The planner moves a clock by that, and the emulator holds SMs for as long. */
#ifndef BT_PLANNER_MOCK_TRANSPORT_H
#define BT_PLANNER_MOCK_TRANSPORT_H

#include "ops/call.h"
#include "planner/network.h"

typedef struct {
    bt_axis axis;
    double seconds, sent;
    const void *from; /* what the rank gives, and where the result goes; either may be empty */
    size_t from_bytes;
    void *to;
    size_t to_bytes;
} bt_mock_call;

/* Initialise the members up to `context`. */
typedef struct bt_mock_transport {
    const bt_network *network;
    bt_fault (*spend)(void *context, const bt_launch *launch, const bt_mock_call *call);
    void *context;

    bt_groups groups;
    bt_messages messages; /* the caller frees them */
    double sent[BT_AXIS_COUNT];
    int open_groups;
    double sent_in_group;
    struct bt_mock_comm {
        bt_axis axis;
        struct bt_mock_transport *mock;
    } comms[BT_AXIS_COUNT];
} bt_mock_transport;

/* The struct must not be moved afterwards. */
void bt_mock_transport_init(bt_mock_transport *mock, bt_mesh mesh);

/* Estimates take the busiest rank of an expert group to have this many times the mean load. */
#define BT_BUSIEST_EXPERT_LOAD 1.5

/* Runs a node that communicates. An exchange of tokens gets the sizes that are to be expected. */
bt_fault bt_mock_transport_run(bt_mock_transport *mock, const bt_call *call);

/* The time of a collective in which the rank sends so much, on the SMs that it may take. */
double bt_message_seconds(const bt_network *network, const bt_mesh *mesh, bt_message_kind kind,
                          bt_axis axis, double sent);

#endif
