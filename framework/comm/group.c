#include "comm/group.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/activity.h"
#include "base/array.h"
#include "comm/monitor.h"
#include "device/module.h"

bool bt_ranks_may_share_gpu(void)
{
    return getenv("BT_SHARE_GPU") != NULL;
}

/* NCCL refuses two ranks on one GPU of one host, so each claims to be a host of its own. */
static void pose_as_own_host(int rank)
{
    char host[32];
    snprintf(host, sizeof host, "blutrain-rank-%d", rank);
    setenv("NCCL_HOSTID", host, 1);
    setenv("NCCL_SOCKET_IFNAME", "lo", 0);
    setenv("NCCL_IB_DISABLE", "1", 0);
}

bt_status bt_transport_find(bt_target target, const bt_transport **out, bt_error *err)
{
    const void *found = &bt_mpi_transport;
    if (target == BT_TARGET_CUDA)
        BT_TRY(err, bt_module_symbol("nccl", "bt_nccl_transport", &found, err));
    *out = found;
    return BT_OK;
}

static bt_status check(const bt_groups *groups, bt_fault fault, bt_error *err)
{
    if (!fault)
        return BT_OK;
    return BT_FAIL(err, BT_FAILED, "cannot connect the ranks over %s: %s", groups->transport->name,
                   fault);
}

static int peers_along(const bt_mesh *mesh, bt_axis axis)
{
    const bool dispatches =
        mesh->dispatch != BT_DISPATCH_ALL_GATHER && bt_axis_parent(axis) == BT_AXIS_EXPERT;
    return axis == BT_AXIS_PIPELINE                                           ? BT_PEERS_NEIGHBOURS
           : axis == BT_AXIS_KV_GATHER                                        ? BT_PEERS_MIRROR
           : dispatches || axis == BT_AXIS_ULYSSES || axis == BT_AXIS_CONTEXT ? BT_PEERS_ALL
                                                                              : BT_PEERS_NONE;
}

/* `all_rendezvous` has an element for each rank. */
static bt_status open_axis(bt_world *world, bt_groups *groups, bt_axis axis,
                           bt_rendezvous *all_rendezvous, bt_error *err)
{
    const bt_mesh *mesh = &groups->mesh;
    bt_rendezvous mine = {
        .first_rank = bt_mesh_rank_at(mesh, axis, 0),
        .index = bt_mesh_index(mesh, axis),
        .size = bt_mesh_size(mesh, axis),
        .sms = bt_mesh_sms(mesh, axis),
        .peers = peers_along(mesh, axis),
    };
    bt_fault fault =
        mine.index == 0 && mine.size > 1 ? groups->transport->make_unique_id(&mine) : NULL;
    BT_TRY(err, bt_world_agree(world, check(groups, fault, err), err));
    bt_world_gather(world, &mine, all_rendezvous, sizeof mine);
    memcpy(mine.unique_id, all_rendezvous[mine.first_rank].unique_id, sizeof mine.unique_id);
    return check(groups, groups->transport->open(&mine, &groups->comms[axis]), err);
}

/* The replicas' communicator also serves the data axis, ZeRO without HSDP, and experts without
 * expert parallelism. */
static bool needs_comm(const bt_mesh *mesh, bt_axis axis)
{
    return bt_mesh_size(mesh, axis) > 1 && axis != BT_AXIS_DATA &&
           (axis != BT_AXIS_SHARD || mesh->shard) &&
           (axis != BT_AXIS_EXPERT_REPLICAS || mesh->expert > 1) &&
           (axis != BT_AXIS_ULYSSES || mesh->ulysses) &&
           (axis != BT_AXIS_EXPERT_NODE ||
            (bt_mesh_size(mesh, axis) < mesh->expert && mesh->dispatch != BT_DISPATCH_ALL_GATHER));
}

/* NCCL's all-to-all among 8 H100s is reported to take 3 GB. Peers on other nodes share buffers. */
size_t bt_groups_device_bytes(const bt_mesh *mesh)
{
    enum { COMMUNICATOR_MIB = 384, PEER_MIB = 400, NODE_PEERS = 7 };
    bt_mesh first = *mesh;
    first.rank = 0;
    size_t mib = 0;
    for (bt_axis axis = 0; axis < BT_AXIS_COUNT; axis++) {
        static const int peers[] = {
            [BT_PEERS_NEIGHBOURS] = 2, [BT_PEERS_MIRROR] = 1, [BT_PEERS_ALL] = NODE_PEERS};
        const int most = peers[peers_along(&first, axis)];
        if (needs_comm(&first, axis))
            mib +=
                COMMUNICATOR_MIB + PEER_MIB * (size_t)BT_MIN(bt_mesh_size(&first, axis) - 1, most);
    }
    return mib << 20;
}

bt_status bt_groups_open(bt_world *world, bt_mesh mesh, bt_target target, bt_groups *groups,
                         bt_error *err)
{
    *groups = (bt_groups){.mesh = mesh};
    if (world->size == 1)
        return BT_OK;
    if (target == BT_TARGET_CUDA && bt_ranks_may_share_gpu())
        pose_as_own_host(world->rank);
    BT_TRY(err, bt_world_agree(world, bt_transport_find(target, &groups->transport, err), err));

    bt_rendezvous *all_rendezvous = calloc((size_t)world->size, sizeof *all_rendezvous);
    bt_status status = bt_world_agree(world, all_rendezvous ? BT_OK : BT_OUT_OF_MEMORY(err), err);
    int comms = 0;
    mesh.rank = 0; /* rank 0 has every axis that any rank has */
    for (bt_axis axis = 0; axis < BT_AXIS_COUNT && status == BT_OK; axis++)
        if (needs_comm(&mesh, axis)) {
            status = open_axis(world, groups, axis, all_rendezvous, err);
            comms++;
        }
    free(all_rendezvous);
    BT_TRY(err, status);
    const bt_transport *transport = groups->transport;
    groups->is_serial =
        comms > 1 && transport->orders_communicators && !transport->orders_communicators();
    return transport->asynchronous_fault ? bt_monitor_start(groups, &groups->monitor, err) : BT_OK;
}

void bt_groups_close(bt_groups *groups)
{
    bt_monitor_stop(groups->monitor);
    for (bt_axis axis = 0; axis < BT_AXIS_COUNT; axis++)
        if (groups->comms[axis])
            groups->transport->close(groups->comms[axis]);
    *groups = (bt_groups){0};
}
