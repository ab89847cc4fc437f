/* GPU binding: which GPU each rank of a node takes. Ranks may see all of the node's GPUs, one each,
 * or sets that overlap, and each numbers its own from 0. So GPUs are told apart by UUID. */
#ifndef BT_STATE_GPU_CHOICE_H
#define BT_STATE_GPU_CHOICE_H

#include <stdbool.h>

#include "base/error.h"

enum { BT_VISIBLE_GPUS_MAX = 64, BT_UUID_BYTES = 48 };

/* What one rank sees, in CUDA's order. */
typedef struct {
    int count;
    char uuids[BT_VISIBLE_GPUS_MAX][BT_UUID_BYTES];
} bt_visible_gpus;

/* Gives each of a node's ranks an index into its own list, such that no two have the same GPU. With
 * the same list for all, rank r gets GPU r. If there is no such choice, that is BT_BAD_INPUT,
 * unless ranks may share. A rank that sees no GPU gets -1. */
bt_status bt_gpus_choose(const bt_visible_gpus *by_rank, int ranks, bool may_share, int *choices,
                         bt_error *err);

#endif
