/* The devices of a world's ranks, joined for collectives: by MPI on CPUs, by NCCL on GPUs. */
#ifndef BT_COMM_GROUP_H
#define BT_COMM_GROUP_H

#include "comm/transport.h"
#include "comm/world.h"

typedef struct bt_group {
    const bt_transport *transport; /* NULL in a world of one */
    void *link;
} bt_group;

bt_status bt_transport_find(bt_target target, const bt_transport **out, bt_error *err);

/* Every rank calls it, with its device open. */
bt_status bt_group_open(bt_world *world, bt_target target, bt_group *group, bt_error *err);
void bt_group_close(bt_group *group); /* accepts {0} */

/* With BT_SHARE_GPU set, several ranks may take turns on one GPU. That tests NCCL on one card. */
bool bt_ranks_may_share_gpu(void);

#endif
