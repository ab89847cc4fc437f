#include "comm/group.h"

#include <stdio.h>
#include <stdlib.h>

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

static bt_status check(const bt_group *group, bt_fault fault, bt_error *err)
{
    if (!fault)
        return BT_OK;
    return BT_FAIL(err, BT_FAILED, "cannot connect the ranks over %s: %s", group->transport->name,
                   fault);
}

bt_status bt_group_open(bt_world *world, bt_target target, bt_group *group, bt_error *err)
{
    *group = (bt_group){0};
    if (world->size == 1)
        return BT_OK;
    if (target == BT_TARGET_CUDA && bt_ranks_may_share_gpu())
        pose_as_own_host(world->rank);
    BT_TRY(err, bt_world_agree(world, bt_transport_find(target, &group->transport, err), err));

    char meeting[BT_MEETING_BYTES];
    bt_fault fault = world->rank == 0 ? group->transport->invite(meeting) : NULL;
    BT_TRY(err, bt_world_agree(world, check(group, fault, err), err));
    bt_world_broadcast(world, 0, meeting, sizeof meeting);
    fault = group->transport->open(meeting, world->rank, world->size, &group->link);
    return check(group, fault, err);
}

void bt_group_close(bt_group *group)
{
    if (group->link)
        group->transport->close(group->link);
    *group = (bt_group){0};
}
