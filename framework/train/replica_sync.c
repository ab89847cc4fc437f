#include "train/replica_sync.h"

#include "runtime/streams.h"

static void *stream_of(const bt_replica_sync *s)
{
    return bt_comm_stream(s->device, s->groups, BT_STREAM_PARAMETERS);
}

bt_status bt_replica_sync_open(bt_replica_sync *sync, bt_error *err)
{
    const bt_plan *plan = sync->plan;
    if (plan->sync_bytes > 0)
        BT_TRY(err, bt_device_allocate(sync->device, plan->sync_bytes, &sync->workspace, err));
    void *arenas[BT_ARENA_COUNT] = {[BT_ARENA_SCRATCH] = sync->workspace};
    for (bt_sync_kind kind = 0; kind < BT_SYNC_KINDS; kind++) {
        for (int v = 0; v < plan->mesh.interleave; v++) {
            bt_executable **executable = &sync->chunks[kind][v].executable;
            if (!plan->syncs[kind][v] || plan->syncs[kind][v]->graph->nodes.count == 0)
                continue;
            BT_TRY(err, bt_executable_create(plan->syncs[kind][v], sync->device, sync->groups,
                                             arenas, executable, err));
            BT_TRY(err, bt_store_bind(&plan->store, *executable, err));
        }
    }
    return BT_OK;
}

void bt_replica_sync_release(bt_replica_sync *sync)
{
    for (bt_sync_kind kind = 0; kind < BT_SYNC_KINDS; kind++) {
        for (int v = 0; v < BT_SPEC_INTERLEAVE_MAX; v++) {
            bt_executable_destroy(sync->chunks[kind][v].executable);
            if (sync->chunks[kind][v].done)
                sync->device->backend->mark_free(sync->chunks[kind][v].done);
        }
    }
    if (sync->workspace)
        bt_device_free(sync->device, sync->workspace);
    *sync = (bt_replica_sync){0};
}

bt_status bt_replica_sync_start(bt_replica_sync *sync, bt_sync_kind kind, int virtual_stage,
                                bt_error *err)
{
    struct bt_chunk_sync *chunk = &sync->chunks[kind][virtual_stage];
    const bt_device *device = sync->device;
    if (!chunk->executable)
        return BT_OK;
    void *stream = stream_of(sync);
    if (stream) {
        BT_TRY(err, bt_device_check(
                        device, device->backend->signal(device->launch.stream, &chunk->done), err));
        BT_TRY(err, bt_device_check(device, device->backend->await(stream, chunk->done), err));
    }
    bt_executable_use_stream(chunk->executable, stream ? stream : device->launch.stream);
    BT_TRY(err, bt_executable_run(chunk->executable, BT_SEGMENT_FORWARD, err));
    return stream ? bt_device_check(device, device->backend->signal(stream, &chunk->done), err)
                  : BT_OK;
}

bt_status bt_replica_sync_await(const bt_replica_sync *sync, bt_sync_kind kind, int virtual_stage,
                                bt_error *err)
{
    const bt_device *device = sync->device;
    void *done = sync->chunks[kind][virtual_stage].done;
    return done ? bt_device_check(device, device->backend->await(device->launch.stream, done), err)
                : BT_OK;
}

int bt_replica_sync_sms(const bt_replica_sync *sync, bt_action action, int64_t micro_batches)
{
    const bt_mesh *mesh = &sync->plan->mesh;
    const int stages = mesh->sizes[BT_AXIS_PIPELINE];
    const bool is_forward = action.segment == BT_SEGMENT_FORWARD;
    const bool in_outer_round =
        is_forward ? action.micro_batch < stages : action.micro_batch >= micro_batches - stages;
    const bt_sync_kind kind = is_forward ? BT_SYNC_GATHER : BT_SYNC_REDUCE;
    const int next = action.virtual_stage + 1;
    if (!in_outer_round || next >= mesh->interleave || !sync->chunks[kind][next].executable ||
        !stream_of(sync))
        return 0;
    return bt_mesh_sms(mesh, bt_mesh_zero_axis(mesh));
}
