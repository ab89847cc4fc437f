#include "train/step_reduction.h"

#include <stdlib.h>
#include <string.h>

#include "base/activity.h"

bt_status bt_step_reduction_init(bt_step_reduction *reduction, const bt_world *world,
                                 size_t metrics, bt_error *err)
{
    const size_t bytes = sizeof(bt_step_sums) + metrics * sizeof(double) +
                         (size_t)world->size * sizeof(bt_rank_times);
    bt_step_sums *sums = calloc(1, bytes);
    if (!sums)
        return BT_OUT_OF_MEMORY(err);
    double *after_sums = (double *)(sums + 1);
    *reduction = (bt_step_reduction){sums, after_sums, (bt_rank_times *)(after_sums + metrics),
                                     bytes / sizeof(double)};
    return BT_OK;
}

void bt_step_reduction_release(bt_step_reduction *reduction)
{
    free(reduction->sums);
    *reduction = (bt_step_reduction){0};
}

void bt_step_reduction_clear(const bt_step_reduction *reduction)
{
    memset(reduction->sums, 0, reduction->count * sizeof(double));
}

void bt_step_reduction_run(const bt_step_reduction *reduction, const bt_world *world)
{
    bt_activity_note(BT_ACTIVITY_WAITING);
    bt_world_sum_each(world, (double *)reduction->sums, reduction->count);
}
