#include "comm/group.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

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

/* `meetings` has room for one from each rank. */
static bt_status open_axis(bt_world *world, bt_groups *groups, bt_axis axis, bt_meeting *meetings,
                           bt_error *err)
{
    const bt_mesh *mesh = &groups->mesh;
    bt_meeting mine = {
        .first_rank = bt_mesh_rank_at(mesh, axis, 0),
        .index = bt_mesh_index(mesh, axis),
        .size = bt_mesh_size(mesh, axis),
        .overlaps = bt_axis_is_of_replicas(axis),
    };
    bt_fault fault = mine.index == 0 && mine.size > 1 ? groups->transport->invite(&mine) : NULL;
    BT_TRY(err, bt_world_agree(world, check(groups, fault, err), err));
    bt_world_gather(world, &mine, meetings, sizeof mine);
    memcpy(mine.token, meetings[mine.first_rank].token, sizeof mine.token);
    return check(groups, groups->transport->open(&mine, &groups->links[axis]), err);
}

/* The replicas' link serves for the data axis, and for experts that are not shared out. */
static bool needs_link(const bt_mesh *mesh, bt_axis axis)
{
    return bt_mesh_size(mesh, axis) > 1 && axis != BT_AXIS_DATA &&
           (axis != BT_AXIS_EXPERT_REPLICAS || mesh->expert > 1);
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

    bt_meeting *meetings = calloc((size_t)world->size, sizeof *meetings);
    bt_status status = meetings ? BT_OK : BT_OUT_OF_MEMORY(err);
    mesh.rank = 0; /* which has every axis that any rank has */
    for (bt_axis axis = 0; axis < BT_AXIS_COUNT && status == BT_OK; axis++)
        if (needs_link(&mesh, axis))
            status = open_axis(world, groups, axis, meetings, err);
    free(meetings);
    return status;
}

void bt_groups_close(bt_groups *groups)
{
    for (bt_axis axis = 0; axis < BT_AXIS_COUNT; axis++)
        if (groups->links[axis])
            groups->transport->close(groups->links[axis]);
    *groups = (bt_groups){0};
}
