/* A rank's links along each axis of the mesh: by MPI between CPUs, by NCCL between GPUs. */
#ifndef BT_COMM_GROUP_H
#define BT_COMM_GROUP_H

#include "comm/mesh.h"
#include "comm/transport.h"
#include "comm/world.h"

typedef struct {
    bt_mesh mesh;
    const bt_transport *transport; /* NULL in a mesh of one */
    void *links[BT_AXIS_COUNT];
    bool is_serial;             /* collectives must all go on one stream, or they could deadlock */
    struct bt_monitor *monitor; /* the thread that polls for asynchronous errors, or NULL */
} bt_groups;

/* Calls one of the transport's collectives, with the arguments that follow its launch. */
#define BT_COLLECTIVE(groups, name, axis, launch, ...)                                             \
    bt_collective_end(axis, launch,                                                                \
                      (bt_collective_begin(axis, launch),                                          \
                       (groups)->transport->name((groups)->links[axis], launch, __VA_ARGS__)))

/* They mark the device's progress. The second passes `fault` on. */
void bt_collective_begin(bt_axis axis, const bt_launch *launch);
bt_fault bt_collective_end(bt_axis axis, const bt_launch *launch, bt_fault fault);

/* An estimate of the device memory that NCCL's buffers take on a rank of the mesh. */
size_t bt_groups_device_bytes(const bt_mesh *mesh);

bt_status bt_transport_find(bt_target target, const bt_transport **out, bt_error *err);

/* Every rank calls it, with its device open. The caller closes the groups either way. */
bt_status bt_groups_open(bt_world *world, bt_mesh mesh, bt_target target, bt_groups *groups,
                         bt_error *err);
void bt_groups_close(bt_groups *groups); /* accepts {0} */

/* With BT_SHARE_GPU set, several ranks may take turns on one GPU. That tests NCCL on one card. */
bool bt_ranks_may_share_gpu(void);

#endif
