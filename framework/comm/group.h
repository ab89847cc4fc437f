/* Process groups: opens a rank's communicators, by MPI between CPUs and by NCCL between GPUs. */
#ifndef BT_COMM_GROUP_H
#define BT_COMM_GROUP_H

#include "comm/collectives.h"
#include "comm/world.h"

/* An estimate of the device memory that NCCL's buffers take on a rank of the mesh. */
size_t bt_groups_device_bytes(const bt_mesh *mesh);

bt_status bt_transport_find(bt_target target, const bt_transport **out, bt_error *err);

/* Every rank calls it, with its device open. The caller closes the groups either way. */
bt_status bt_groups_open(bt_world *world, bt_mesh mesh, bt_target target, bt_groups *groups,
                         bt_error *err);
void bt_groups_close(bt_groups *groups); /* accepts {0} */

/* With BT_SHARE_GPU set, several ranks may time-share one GPU. That tests NCCL on one card. */
bool bt_ranks_may_share_gpu(void);

#endif
