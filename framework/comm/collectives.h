/* A rank's communicators along each axis of the mesh, and how a collective is called on one. */
#ifndef BT_COMM_COLLECTIVES_H
#define BT_COMM_COLLECTIVES_H

#include "comm/mesh.h"
#include "comm/transport.h"

typedef struct {
    bt_mesh mesh;
    const bt_transport *transport; /* NULL in a mesh of one */
    void *comms[BT_AXIS_COUNT];
    bool is_serial;             /* collectives must all go on one stream, or they could deadlock */
    struct bt_monitor *monitor; /* the thread that polls for asynchronous errors, or NULL */
} bt_groups;

/* Calls one of the transport's collectives, with the arguments that follow its launch. */
#define BT_COLLECTIVE(groups, name, axis, launch, ...)                                             \
    bt_collective_end(axis, launch,                                                                \
                      (bt_collective_begin(axis, launch),                                          \
                       (groups)->transport->name((groups)->comms[axis], launch, __VA_ARGS__)))

/* These mark the device's progress around a collective. bt_collective_end passes `fault` on. */
void bt_collective_begin(bt_axis axis, const bt_launch *launch);
bt_fault bt_collective_end(bt_axis axis, const bt_launch *launch, bt_fault fault);

/* The collectives along the axis between these two are launched as one. */
bt_fault bt_group_begin(const bt_groups *groups, bt_axis axis, const bt_launch *launch);
bt_fault bt_group_end(const bt_groups *groups, bt_axis axis, const bt_launch *launch,
                      bt_fault fault);

#endif
