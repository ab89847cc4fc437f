#include "planner/estimate.h"

#include <math.h>
#include <stdlib.h>

#include "planner/mock_transport.h"
#include "planner/timeline.h"
#include "state/hardware.h"
#include "train/auto_micro_batch.h"

static void add_stage(bt_estimate *out, int stage, const bt_simulated_step *rank, size_t room)
{
    out->peak_activation_bytes = BT_MAX(out->peak_activation_bytes, rank->memory.of_passes);
    out->offloaded_bytes = BT_MAX(out->offloaded_bytes, rank->memory.offloaded);
    if (rank->memory_bytes > out->memory_bytes || bt_memory_total(rank->memory) > room) {
        out->memory_bytes = rank->memory_bytes;
        out->memory = rank->memory;
    }
    for (bt_axis axis = 0; axis < BT_AXIS_COUNT; axis++)
        out->sent[axis] = fmax(out->sent[axis], rank->sent[axis]);
    out->step_seconds = fmax(out->step_seconds, rank->times.busy.seconds);
    if (rank->times.busy.compute > out->busy.compute) {
        out->busiest_stage = stage;
        out->busy = rank->times.busy;
    }
}

static bt_status play(const bt_spec *spec, const bt_simulated_step *first,
                      const bt_stage_times *times, bt_estimate *out, bt_error *err)
{
    const bt_network network = bt_machine_network(&out->machine, spec, &out->mesh);
    /* A CPU's transfers hold up its actions, and so are in their times already. */
    const double transfer =
        bt_target_of(spec) == BT_TARGET_CPU
            ? 0
            : bt_message_seconds(&network, &out->mesh, BT_SEND, BT_AXIS_PIPELINE,
                                 (double)first->boundary_bytes);
    bt_duration step = {0};
    BT_TRY(err,
           bt_timeline_play(&(bt_timeline){out->mesh, &first->table, &first->cut, transfer, times},
                            &step, err));
    out->step_seconds = step.seconds;
    out->exposed_seconds = fmax(step.seconds - step.compute, 0);
    return bt_pipeline_bubble(&first->table, &out->bubble, err);
}

bt_status bt_estimate_step(const bt_spec *spec, size_t room, double seconds, bt_estimate *out,
                           bt_error *err)
{
    const int stages = out->mesh.sizes[BT_AXIS_PIPELINE];
    const int threads = bt_cpu_threads(spec, (int)(spec->resources.ranks / spec->resources.nodes));
    bt_stage_times *times = calloc((size_t)stages, sizeof *times);
    if (!times)
        return BT_OUT_OF_MEMORY(err);
    bt_simulated_step first = {0}, later;
    bt_status status = BT_OK;
    bool goes_on = true;
    for (int stage = 0; stage < stages && goes_on; stage++) {
        if (!bt_stage_stands_out(&first.cut, &out->mesh, stage))
            continue;
        bt_mesh mesh = out->mesh;
        mesh.rank = bt_mesh_rank_at(&mesh, BT_AXIS_PIPELINE, stage);
        bt_simulated_step *rank = stage ? &later : &first;
        status = bt_simulate_step(spec, &out->machine, mesh, threads, rank, err);
        add_stage(out, stage, rank, room);
        times[stage] = rank->times;
        goes_on =
            status == BT_OK && bt_memory_total(rank->memory) <= room && out->step_seconds < seconds;
        if (stage)
            bt_simulated_step_release(rank);
    }
    if (goes_on)
        status = play(spec, &first, times, out, err);
    bt_simulated_step_release(&first);
    free(times);
    return status;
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
    return bt_estimate_step(spec, SIZE_MAX, INFINITY, out, err);
}
