#include "planner/estimate.h"

#include <math.h>
#include <stdlib.h>

#include "state/hardware.h"
#include "train/auto_micro_batch.h"

bt_status bt_estimate_add_stage(const bt_spec *spec, int stage, bt_estimate *out, bt_memory *memory,
                                bt_error *err)
{
    bt_mesh mesh = out->mesh;
    mesh.rank = bt_mesh_rank_at(&mesh, BT_AXIS_PIPELINE, stage);
    int threads = bt_cpu_threads(spec, (int)(spec->resources.ranks / spec->resources.nodes));
    bt_simulated_step rank;
    bt_status status = bt_simulate_step(spec, mesh, threads, &rank, err);
    const bt_network network = bt_machine_network(&out->machine, spec, &mesh);
    const bt_communication communication = bt_communication_of(&network, &mesh, &rank);
    free(rank.messages.items);
    BT_TRY(err, status);

    *memory = rank.memory;
    out->offloaded_bytes = BT_MAX(out->offloaded_bytes, rank.memory.offloaded);
    if (rank.memory_bytes > out->memory_bytes) {
        out->memory_bytes = rank.memory_bytes;
        out->memory = rank.memory;
    }
    for (bt_axis axis = 0; axis < BT_AXIS_COUNT; axis++)
        out->sent[axis] = fmax(out->sent[axis], rank.sent[axis]);
    out->bubble = fmax(out->bubble, rank.bubble);
    const bt_step_time time = bt_step_time_of(&out->machine, spec, &mesh, &rank, communication);
    if (time.seconds > out->step_seconds) {
        out->step_seconds = time.seconds;
        out->exposed_seconds = time.exposed_communication;
    }
    return BT_OK;
}

/* The second stage is the first that sends both ways. */
bool bt_stage_is_simulated(const bt_spec *spec, const bt_mesh *mesh, int stage)
{
    return stage == 1 || bt_stage_may_be_fullest(spec, mesh, stage);
}

size_t bt_layout_room(const bt_machine *machine, const bt_spec *spec, const bt_mesh *mesh)
{
    const size_t room = bt_machine_room(machine, spec);
    const size_t nccl = bt_target_of(spec) == BT_TARGET_CUDA ? bt_groups_device_bytes(mesh) : 0;
    return room - BT_MIN(room, nccl);
}

bt_status bt_estimate_layout(bt_spec *spec, bt_estimate *out, bt_error *err)
{
    out->mesh = bt_mesh_of(spec, (int)spec->resources.ranks, 0);
    const size_t room = bt_layout_room(&out->machine, spec, &out->mesh);
    bt_status status = bt_auto_micro_batch(spec, out->mesh, true, room, err);
    if (status != BT_OK && status != BT_NO_MEMORY)
        return status;
    out->fits = status == BT_OK;
    for (int stage = 0; stage < out->mesh.sizes[BT_AXIS_PIPELINE]; stage++)
        if (bt_stage_is_simulated(spec, &out->mesh, stage))
            BT_TRY(err, bt_estimate_add_stage(spec, stage, out, &(bt_memory){0}, err));
    return BT_OK;
}
