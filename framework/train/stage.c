#include "train/stage.h"

#include <stdlib.h>

#include "base/activity.h"
#include "device/progress.h"

static bt_status load_chunk(bt_stage *s, bt_stash *stash, bt_purpose purpose,
                            const bt_program *program, bt_executable **out, bt_error *err)
{
    void *arenas[] = {[BT_ARENA_SCRATCH] = s->scratch, [BT_ARENA_KEPT] = stash->kept};
    BT_TRY(err, bt_executable_create(program, s->device, s->groups, arenas, out, err));
    for (bt_boundary boundary = 0; boundary < BT_BOUNDARY_COUNT; boundary++)
        BT_TRY(err, bt_executable_bind(*out, bt_boundary_name(boundary), BT_IO_BOUNDARY,
                                       &stash->boundaries[boundary], err));
    BT_TRY(err, bt_executable_bind(*out, "loss", BT_IO_DATA, &s->loss, err));
    BT_TRY(err, bt_executable_bind(*out, "loss_scale", BT_IO_DATA, &s->loss_scale, err));
    BT_TRY(err, bt_metric_sums_bind(&s->metrics[purpose], *out, err));
    BT_TRY(err, bt_batch_loader_bind(&s->loader, *out, err));
    return bt_store_bind(&s->plan->store, *out, err);
}

static bt_status open_stash(bt_stage *s, int index, bt_error *err)
{
    const bt_plan *plan = s->plan;
    bt_stash *stash = &s->stashes[index];
    BT_TRY(err, bt_device_allocate(s->device, plan->arena_bytes[BT_ARENA_KEPT], &stash->kept, err));
    for (bt_boundary boundary = 0; boundary < BT_BOUNDARY_COUNT; boundary++)
        BT_TRY(err, bt_tensor_create(s->device, plan->boundaries[boundary >= BT_GRADIENT_IN],
                                     &stash->boundaries[boundary], err));
    for (bt_purpose purpose = 0; purpose < BT_PURPOSE_COUNT; purpose++) {
        const bt_work *work = &plan->work[purpose];
        for (int virtual_stage = 0;
             index < work->schedule.stashes && virtual_stage < plan->mesh.interleave;
             virtual_stage++)
            BT_TRY(err, load_chunk(s, stash, purpose, work->chunks[virtual_stage],
                                   &stash->chunks[purpose][virtual_stage], err));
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
    stage->stashes = calloc((size_t)plan->stashes, sizeof *stage->stashes);
    if (!stage->stashes)
        return BT_OUT_OF_MEMORY(err);
    for (int stash = 0; stash < plan->stashes; stash++)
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
    for (bt_boundary boundary = 0; boundary < BT_BOUNDARY_COUNT; boundary++)
        bt_tensor_release(&stash->boundaries[boundary]);
    bt_device_free(device, stash->kept);
}

void bt_stage_release(bt_stage *stage)
{
    for (int stash = 0; stage->stashes && stash < stage->plan->stashes; stash++)
        release_stash(stage->device, &stage->stashes[stash]);
    free(stage->stashes);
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

bt_status bt_stage_run_part(const bt_stage *s, bt_executable *executable, bt_part part,
                            bt_error *err)
{
    if (s->profile)
        return bt_profile_run(s->profile, executable, part, err);
    BT_TRY(err, bt_executable_run(executable, part, err));
    return bt_device_check(s->device, bt_progress_mark_program(&s->device->launch), err);
}

static bt_status send_and_receive(const bt_stage *s, const bt_pipeline_slot *slot, bt_error *err)
{
    bt_transfer transfers[BT_TRANSFERS_MAX];
    for (int i = 0; i < slot->send_recv_count; i++) {
        const bt_send_recv *h = &slot->send_recvs[i];
        const bt_tensor *tensor = &s->stashes[h->stash].boundaries[h->boundary];
        bool sends = h->boundary == BT_ACTIVATION_OUT || h->boundary == BT_GRADIENT_OUT;
        transfers[i] = (bt_transfer){h->stage, sends, tensor->data, bt_type_bytes(&tensor->type)};
    }
    bt_activity_note("exchanging with the neighbouring stages");
    bt_fault fault = BT_COLLECTIVE(s->groups, send_recv, BT_AXIS_PIPELINE, &s->device->launch,
                                   transfers, slot->send_recv_count);
    return bt_device_check(s->device, fault, err);
}

static bt_status start_loss(const bt_stage *stage, double scale, bt_error *err)
{
    const float zero = 0, loss_scale = (float)scale;
    BT_TRY(err, bt_tensor_write(&stage->loss, &zero, err));
    return bt_tensor_write(&stage->loss_scale, &loss_scale, err);
}

bt_status bt_stage_run(const bt_stage *stage, bt_purpose purpose, double scale, bt_error *err)
{
    BT_TRY(err, start_loss(stage, scale, err));
    BT_TRY(err, bt_metric_sums_clear(&stage->metrics[purpose], err));
    BT_EACH(slot, stage->plan->work[purpose].schedule.slots) {
        if (slot->send_recv_count > 0)
            BT_TRY(err, send_and_receive(stage, slot, err));
        if (!slot->works || slot->micro_batch < stage->loader.first_micro_batch)
            continue;
        /* A backward pass needs its micro-batch uploaded again, since others have come between. */
        BT_TRY(err, bt_batch_loader_upload(&stage->loader, slot->micro_batch, err));
        bt_executable *chunk = stage->stashes[slot->stash].chunks[purpose][slot->virtual_stage];
        bt_executable_set_last_micro_batch(chunk,
                                           slot->micro_batch == stage->loader.micro_batches - 1);
        BT_TRY(err, bt_stage_run_part(stage, chunk,
                                      slot->backward ? BT_AFTER_PAUSE : BT_BEFORE_PAUSE, err));
    }
    return BT_OK;
}
