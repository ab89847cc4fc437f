#include "train/stage.h"

#include <stdlib.h>

#include "device/progress.h"

static bt_status load_chunk(bt_stage *s, bt_stash *stash, bt_purpose purpose,
                            const bt_program *program, bt_executable **out, bt_error *err)
{
    void *arenas[] = {[BT_ARENA_SCRATCH] = s->scratch, [BT_ARENA_KEPT] = stash->kept};
    BT_TRY(err, bt_executable_create(program, s->device, s->groups, arenas, out, err));
    for (bt_boundary boundary = 0; boundary < BT_BOUNDARY_COUNT; boundary++)
        BT_TRY(err, bt_executable_bind(*out, bt_boundary_name(boundary), BT_IO_BOUNDARY,
                                       &s->boundaries[boundary], err));
    BT_TRY(err, bt_executable_bind(*out, "loss", BT_IO_DATA, &s->loss, err));
    BT_TRY(err, bt_executable_bind(*out, "loss_scale", BT_IO_DATA, &s->loss_scale, err));
    BT_TRY(err, bt_metric_sums_bind(&s->metrics[purpose], *out, err));
    BT_TRY(err, bt_batch_loader_bind(&s->loader, *out, err));
    return bt_store_bind(&s->plan->store, *out, err);
}

/* Validation keeps nothing between segments, so it uses the first stash alone. */
static bt_status open_stash(bt_stage *s, size_t index, bt_error *err)
{
    const bt_plan *plan = s->plan;
    bt_stash *stash = &s->stashes[index];
    BT_TRY(err, bt_device_allocate(s->device, bt_plan_stash_bytes(plan, index), &stash->kept, err));
    for (bt_purpose purpose = 0; purpose < BT_PURPOSE_COUNT; purpose++) {
        const bt_work *work = &plan->work[purpose];
        for (int v = 0; index < work->schedule.stashes.count && v < plan->mesh.interleave; v++)
            if (work->schedule.stashes.items[index] & BT_BIT(v))
                BT_TRY(err, load_chunk(s, stash, purpose, work->chunks[v],
                                       &stash->chunks[purpose][v], err));
    }
    return BT_OK;
}

static bt_status open_metrics(bt_stage *s, bt_error *err)
{
    const bt_plan *plan = s->plan;
    size_t count = plan->layer_norms.count + plan->host_metrics;
    for (bt_purpose purpose = 0; purpose < BT_PURPOSE_COUNT; purpose++) {
        const bt_metric_names *names = &plan->work[purpose].metrics;
        count += names->count;
        BT_TRY(err, bt_metric_sums_open(&s->metrics[purpose], names, s->device, err));
    }
    if (count > 0 && !(s->named = calloc(count, sizeof *s->named)))
        return BT_OUT_OF_MEMORY(err);
    return BT_OK;
}

bt_status bt_stage_open(bt_stage *stage, const bt_spec *spec, bt_error *err)
{
    const bt_plan *plan = stage->plan;
    const bt_type scalar = {BT_F32, BT_SCALAR};
    bt_progress_enable(stage->device->backend);
    BT_TRY(err, bt_batch_loader_init(&stage->loader, spec, &plan->mesh, stage->device, err));
    BT_TRY(err, bt_tensor_create(stage->device, scalar, &stage->loss, err));
    BT_TRY(err, bt_tensor_create(stage->device, scalar, &stage->loss_scale, err));
    BT_TRY(err, bt_device_allocate(stage->device, plan->arena_bytes[BT_ARENA_SCRATCH],
                                   &stage->scratch, err));
    BT_TRY(err, open_metrics(stage, err));
    for (bt_boundary boundary = 0; boundary < BT_BOUNDARY_COUNT; boundary++)
        BT_TRY(err, bt_tensor_create(stage->device, plan->boundaries[boundary >= BT_GRADIENT_IN],
                                     &stage->boundaries[boundary], err));
    stage->p2p_buffers = (bt_p2p_buffers){plan, stage->device, .groups = stage->groups};
    BT_TRY(err, bt_p2p_buffers_open(&stage->p2p_buffers, err));
    stage->sync = (bt_replica_sync){plan, stage->device, .groups = stage->groups};
    BT_TRY(err, bt_replica_sync_open(&stage->sync, err));
    stage->stashes = calloc(bt_plan_stashes(plan), sizeof *stage->stashes);
    if (!stage->stashes)
        return BT_OUT_OF_MEMORY(err);
    for (size_t stash = 0; stash < bt_plan_stashes(plan); stash++)
        BT_TRY(err, open_stash(stage, stash, err));
    stage->updater = (bt_updater){plan, stage->device, .groups = stage->groups};
    return plan->update
               ? bt_updater_open(&stage->updater, stage->scratch, &stage->metrics[BT_TRAIN], err)
               : BT_OK;
}

static void release_stash(bt_device *device, bt_stash *stash)
{
    for (bt_purpose purpose = 0; purpose < BT_PURPOSE_COUNT; purpose++)
        for (int virtual_stage = 0; virtual_stage < BT_SPEC_INTERLEAVE_MAX; virtual_stage++)
            bt_executable_destroy(stash->chunks[purpose][virtual_stage]);
    bt_device_free(device, stash->kept);
}

void bt_stage_release(bt_stage *stage)
{
    for (size_t stash = 0; stage->stashes && stash < bt_plan_stashes(stage->plan); stash++)
        release_stash(stage->device, &stage->stashes[stash]);
    free(stage->stashes);
    for (bt_boundary boundary = 0; boundary < BT_BOUNDARY_COUNT; boundary++)
        bt_tensor_release(&stage->boundaries[boundary]);
    bt_p2p_buffers_release(&stage->p2p_buffers);
    bt_replica_sync_release(&stage->sync);
    bt_updater_release(&stage->updater);
    bt_batch_loader_release(&stage->loader);
    bt_tensor_release(&stage->loss);
    bt_tensor_release(&stage->loss_scale);
    for (bt_purpose purpose = 0; purpose < BT_PURPOSE_COUNT; purpose++)
        bt_metric_sums_release(&stage->metrics[purpose]);
    free(stage->named);
    if (stage->scratch)
        bt_device_free(stage->device, stage->scratch);
    *stage = (bt_stage){0};
}

static bt_status run_segment(const bt_stage *s, bt_executable *executable, bt_segment_id segment,
                             bt_error *err)
{
    if (s->profile)
        return bt_profile_run(s->profile, executable, segment, err);
    BT_TRY(err, bt_executable_run(executable, segment, err));
    return bt_device_check(s->device, bt_progress_mark_program(&s->device->launch), err);
}

bt_status bt_stage_begin(bt_stage *stage, bt_error *err)
{
    for (int v = 0; v < stage->plan->mesh.interleave; v++)
        BT_TRY(err, bt_replica_sync_start(&stage->sync, BT_SYNC_GATHER, v, err));
    return BT_OK;
}

bt_status bt_stage_end(const bt_stage *stage, bt_error *err)
{
    for (int v = 0; v < stage->plan->mesh.interleave; v++)
        BT_TRY(err, bt_replica_sync_await(&stage->sync, BT_SYNC_REDUCE, v, err));
    return bt_device_check(stage->device, bt_p2p_buffers_join(&stage->p2p_buffers), err);
}

bt_status bt_stage_run_slot(bt_stage *stage, bt_purpose purpose, const bt_pipeline_slot *slot,
                            bt_error *err)
{
    const bt_action action = slot->action;
    const bt_batch_loader *loader = &stage->loader;
    BT_TRY(err,
           bt_device_check(stage->device, bt_p2p_buffers_transfer(&stage->p2p_buffers, slot), err));
    if (!action.works || action.micro_batch < loader->first_micro_batch)
        return BT_OK;
    /* A backward pass needs its micro-batch uploaded again, since others have come between. */
    BT_TRY(err, bt_batch_loader_upload(loader, action.micro_batch, err));
    bt_executable *chunk = stage->stashes[slot->stash].chunks[purpose][action.virtual_stage];
    const unsigned place =
        bt_first_or_last(action.micro_batch, loader->first_micro_batch, loader->micro_batches);
    bt_executable_set_micro_batch(chunk, place);
    bt_executable_leave_sms(chunk,
                            bt_replica_sync_sms(&stage->sync, action, loader->micro_batches));
    if (place & BT_FIRST_MICRO_BATCH)
        BT_TRY(err, bt_replica_sync_await(&stage->sync, BT_SYNC_GATHER, action.virtual_stage, err));
    const bt_tensor *in = &stage->boundaries[action.segment ? BT_GRADIENT_IN : BT_ACTIVATION_IN],
                    *out = in + 1;
    BT_TRY(err,
           bt_device_check(stage->device,
                           bt_p2p_buffer_take(&stage->p2p_buffers, slot->recv_buffer, in), err));
    BT_TRY(err, run_segment(stage, chunk, action.segment, err));
    BT_TRY(err,
           bt_device_check(stage->device,
                           bt_p2p_buffer_put(&stage->p2p_buffers, slot->send_buffer, out), err));
    const bool ends_chunk = (place & BT_LAST_MICRO_BATCH) &&
                            action.segment == BT_SEGMENT_BACKWARD + stage->plan->mesh.zero_bubble;
    return ends_chunk
               ? bt_replica_sync_start(&stage->sync, BT_SYNC_REDUCE, action.virtual_stage, err)
               : BT_OK;
}

static bt_status start_loss(const bt_stage *stage, double scale, bt_error *err)
{
    const float zero = 0, loss_scale = (float)scale;
    BT_TRY(err, bt_tensor_write(&stage->loss, &zero, err));
    return bt_tensor_write(&stage->loss_scale, &loss_scale, err);
}

bt_status bt_stage_run(bt_stage *stage, bt_purpose purpose, double scale, bt_error *err)
{
    BT_TRY(err, start_loss(stage, scale, err));
    BT_TRY(err, bt_metric_sums_clear(&stage->metrics[purpose], err));
    BT_TRY(err, bt_stage_begin(stage, err));
    BT_EACH(slot, stage->plan->work[purpose].schedule.slots)
        BT_TRY(err, bt_stage_run_slot(stage, purpose, slot, err));
    return bt_stage_end(stage, err);
}
