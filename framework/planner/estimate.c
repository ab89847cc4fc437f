#include "planner/estimate.h"

#include <math.h>
#include <stdlib.h>

#include "state/hardware.h"
#include "train/auto_micro_batch.h"

static bt_status add_stage(const bt_spec *spec, int stage, bt_estimate *out, bt_error *err)
{
    bt_mesh mesh = out->mesh;
    mesh.rank = bt_mesh_rank_at(&mesh, BT_AXIS_PIPELINE, stage);
    int threads = bt_cpu_threads(spec, (int)(spec->resources.ranks / spec->resources.nodes));
    bt_simulated_step rank;
    bt_status status = bt_simulate_step(spec, mesh, threads, &rank, err);
    free(rank.messages.items);
    BT_TRY(err, status);

    if (rank.memory_bytes > out->memory_bytes) {
        out->memory_bytes = rank.memory_bytes;
        out->memory = rank.memory;
    }
    for (bt_axis axis = 0; axis < BT_AXIS_COUNT; axis++)
        out->sent[axis] = fmax(out->sent[axis], rank.sent[axis]);
    out->bubble = fmax(out->bubble, rank.bubble);
    out->step_seconds = fmax(out->step_seconds, bt_step_seconds(&out->machine, spec, &mesh, &rank));
    return BT_OK;
}

bt_status bt_estimate_layout(bt_spec *spec, bool only_if_fits, bt_estimate *out, bt_error *err)
{
    out->mesh = bt_mesh_of(spec, (int)spec->resources.ranks, 0);
    size_t room = bt_machine_room(&out->machine, spec);
    if (bt_target_of(spec) == BT_TARGET_CUDA)
        room -= BT_MIN(room, bt_groups_device_bytes(&out->mesh));
    bt_status status = bt_auto_micro_batch(spec, out->mesh, true, room, err);
    if (status != BT_OK && status != BT_NO_MEMORY)
        return status;
    out->fits = status == BT_OK;

    /* The stages between the second and the last do no more than the second. */
    int stages = out->mesh.sizes[BT_AXIS_PIPELINE];
    for (int stage = 0; stage < stages && (out->fits || !only_if_fits); stage++)
        if (stage < 2 || stage == stages - 1)
            BT_TRY(err, add_stage(spec, stage, out, err));
    return BT_OK;
}
