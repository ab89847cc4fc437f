#include "train/stage.h"

#include <stdlib.h>

#include "base/activity.h"
#include "device/progress.h"
#include "train/schedule.h"
#include "train/update.h"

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
    const bt_type norms = {BT_F32, BT_DIMS({(int64_t)plan->layer_norms.count, BT_ROLE_NONE})};
    return plan->layer_norms.count ? bt_tensor_create(s->device, norms, &s->layer_norms, err)
                                   : BT_OK;
}

bt_status bt_stage_read_layer_norms(const bt_stage *stage, bt_named_metric *out, bt_error *err)
{
    const bt_metric_names *names = &stage->plan->layer_norms;
    if (names->count == 0)
        return BT_OK;
    float *values = calloc(names->count, sizeof *values);
    bt_status status =
        values ? bt_tensor_read(&stage->layer_norms, values, err) : BT_OUT_OF_MEMORY(err);
    for (size_t i = 0; values && i < names->count; i++)
        out[i] = (bt_named_metric){names->items[i].text, values[i]};
    free(values);
    return status;
}

static bt_status load_update(bt_stage *s, bt_error *err)
{
    const bt_type rates = {BT_F32, BT_DIMS({BT_ADAMW_RATES, BT_ROLE_NONE})};
    void *arenas[BT_ARENA_COUNT] = {[BT_ARENA_SCRATCH] = s->scratch};
    BT_TRY(err, bt_tensor_create(s->device, rates, &s->rates, err));
    BT_TRY(err, bt_tensor_create(s->device, (bt_type){BT_I64, BT_SCALAR}, &s->step, err));
    BT_TRY(err, bt_tensor_create(s->device, s->loss.type, &s->grad_norm, err));
    BT_TRY(err,
           bt_executable_create(s->plan->update, s->device, s->groups, arenas, &s->update, err));
    BT_TRY(err, bt_executable_bind(s->update, "rates", BT_IO_DATA, &s->rates, err));
    BT_TRY(err, bt_executable_bind(s->update, "step", BT_IO_DATA, &s->step, err));
    BT_TRY(err, bt_executable_bind(s->update, "grad_norm", BT_IO_DATA, &s->grad_norm, err));
    BT_TRY(err, bt_executable_bind(s->update, "layer_norms", BT_IO_DATA, &s->layer_norms, err));
    BT_TRY(err, bt_metric_sums_bind(&s->metrics[BT_TRAIN], s->update, err));
    return bt_update_bind(s->update, &s->plan->store, err);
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
    return plan->update ? load_update(stage, err) : BT_OK;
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
    bt_executable_destroy(stage->update);
    bt_batch_loader_release(&stage->loader);
    bt_tensor_release(&stage->loss);
    bt_tensor_release(&stage->loss_scale);
    bt_tensor_release(&stage->rates);
    bt_tensor_release(&stage->step);
    bt_tensor_release(&stage->grad_norm);
    bt_tensor_release(&stage->layer_norms);
    for (bt_purpose purpose = 0; purpose < BT_PURPOSE_COUNT; purpose++)
        bt_metric_sums_release(&stage->metrics[purpose]);
    free(stage->named);
    if (stage->scratch)
        bt_device_free(stage->device, stage->scratch);
    *stage = (bt_stage){0};
}

static bt_status run_part(const bt_stage *s, bt_executable *executable, bt_part part, bt_error *err)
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
        BT_TRY(err, run_part(stage, chunk, slot->backward ? BT_AFTER_PAUSE : BT_BEFORE_PAUSE, err));
    }
    return BT_OK;
}

static bt_status write_rates(const bt_stage *stage, const bt_spec *spec, int64_t step,
                             bt_error *err)
{
    float rates[BT_ADAMW_RATES];
    const bt_adamw_settings betas = {.beta1 = spec->optimizer.betas[0],
                                     .beta2 = spec->optimizer.betas[1]};
    bt_adamw_rates(betas, bt_learning_rate(spec, step), step, rates);
    BT_TRY(err, bt_tensor_write(&stage->rates, rates, err));
    return bt_tensor_write(&stage->step, &step, err);
}

bt_status bt_stage_update(const bt_stage *stage, const bt_spec *spec, int64_t step, bt_error *err)
{
    BT_TRY(err, write_rates(stage, spec, step, err));
    return run_part(stage, stage->update, BT_BEFORE_PAUSE, err);
}
