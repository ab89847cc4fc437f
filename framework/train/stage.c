#include "train/stage.h"

#include <stdlib.h>

#include "base/activity.h"
#include "device/progress.h"
#include "train/schedule.h"
#include "train/update.h"

static bt_status load_chunk(bt_stage *s, bt_work_slot *slot, bt_purpose purpose,
                            const bt_program *program, bt_executable **out, bt_error *err)
{
    void *arenas[] = {[BT_ARENA_SCRATCH] = s->scratch, [BT_ARENA_KEPT] = slot->kept};
    BT_TRY(err, bt_executable_create(program, s->device, s->groups, arenas, out, err));
    for (bt_boundary boundary = 0; boundary < BT_BOUNDARY_COUNT; boundary++)
        BT_TRY(err, bt_executable_bind(*out, bt_boundary_name(boundary), BT_IO_BOUNDARY,
                                       &slot->boundaries[boundary], err));
    BT_TRY(err, bt_executable_bind(*out, "loss", BT_IO_DATA, &s->loss, err));
    BT_TRY(err, bt_executable_bind(*out, "loss_scale", BT_IO_DATA, &s->loss_scale, err));
    BT_TRY(err, bt_metric_sums_bind(&s->metrics[purpose], *out, err));
    BT_TRY(err, bt_batch_loader_bind(&s->feed, *out, err));
    return bt_weights_bind(&s->plan->weights, *out, err);
}

static bt_status open_slot(bt_stage *s, int index, bt_error *err)
{
    const bt_plan *plan = s->plan;
    bt_work_slot *slot = &s->slots[index];
    BT_TRY(err, bt_device_allocate(s->device, plan->arena_bytes[BT_ARENA_KEPT], &slot->kept, err));
    for (bt_boundary boundary = 0; boundary < BT_BOUNDARY_COUNT; boundary++)
        BT_TRY(err, bt_tensor_create(s->device, plan->boundary, &slot->boundaries[boundary], err));
    for (bt_purpose purpose = 0; purpose < BT_PURPOSE_COUNT; purpose++) {
        const bt_work *work = &plan->work[purpose];
        for (int turn = 0; index < work->timetable.slots && turn < plan->mesh.interleave; turn++)
            BT_TRY(err, load_chunk(s, slot, purpose, work->chunks[turn],
                                   &slot->chunks[purpose][turn], err));
    }
    return BT_OK;
}

static bt_status open_metrics(bt_stage *s, bt_error *err)
{
    const bt_plan *plan = s->plan;
    size_t count = plan->layer_norms.count;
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
    return bt_update_bind(s->update, &s->plan->weights, err);
}

bt_status bt_stage_open(bt_stage *stage, const bt_spec *spec, bt_error *err)
{
    const bt_plan *plan = stage->plan;
    const bt_type scalar = {BT_F32, BT_SCALAR};
    bt_progress_enable(stage->device->backend);
    BT_TRY(err, bt_batch_loader_init(&stage->feed, spec, &plan->mesh, stage->device, err));
    BT_TRY(err, bt_tensor_create(stage->device, scalar, &stage->loss, err));
    BT_TRY(err, bt_tensor_create(stage->device, scalar, &stage->loss_scale, err));
    BT_TRY(err, bt_device_allocate(stage->device, plan->arena_bytes[BT_ARENA_SCRATCH],
                                   &stage->scratch, err));
    BT_TRY(err, open_metrics(stage, err));
    stage->slots = calloc((size_t)plan->slots, sizeof *stage->slots);
    if (!stage->slots)
        return BT_OUT_OF_MEMORY(err);
    for (int slot = 0; slot < plan->slots; slot++)
        BT_TRY(err, open_slot(stage, slot, err));
    return plan->update ? load_update(stage, err) : BT_OK;
}

static void release_slot(bt_device *device, bt_work_slot *slot)
{
    for (bt_purpose purpose = 0; purpose < BT_PURPOSE_COUNT; purpose++)
        for (int turn = 0; turn < BT_SPEC_INTERLEAVE_MAX; turn++)
            bt_executable_destroy(slot->chunks[purpose][turn]);
    for (bt_boundary boundary = 0; boundary < BT_BOUNDARY_COUNT; boundary++)
        bt_tensor_release(&slot->boundaries[boundary]);
    bt_device_free(device, slot->kept);
}

void bt_stage_release(bt_stage *stage)
{
    for (int slot = 0; stage->slots && slot < stage->plan->slots; slot++)
        release_slot(stage->device, &stage->slots[slot]);
    free(stage->slots);
    bt_executable_destroy(stage->update);
    bt_batch_loader_release(&stage->feed);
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

static bt_status hand_over(const bt_stage *s, const bt_pipeline_slot *tick, bt_error *err)
{
    bt_transfer transfers[BT_TRANSFERS_MAX];
    for (int i = 0; i < tick->hand_over_count; i++) {
        const bt_hand_over *h = &tick->hand_overs[i];
        const bt_tensor *tensor = &s->slots[h->slot].boundaries[h->boundary];
        bool sends = h->boundary == BT_ACTIVATION_OUT || h->boundary == BT_GRADIENT_OUT;
        transfers[i] = (bt_transfer){h->stage, sends, tensor->data, bt_type_bytes(&tensor->type)};
    }
    bt_activity_note("exchanging with the neighbouring stages");
    bt_fault fault = BT_COLLECTIVE(s->groups, exchange, BT_AXIS_PIPELINE, &s->device->launch,
                                   transfers, tick->hand_over_count);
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
    BT_EACH(tick, stage->plan->work[purpose].timetable.ticks) {
        if (tick->hand_over_count > 0)
            BT_TRY(err, hand_over(stage, tick, err));
        if (!tick->works)
            continue;
        /* Again for a backward pass, since other micro-batches have come between. */
        BT_TRY(err, bt_batch_loader_upload(&stage->feed, tick->micro_batch, err));
        bt_executable *chunk = stage->slots[tick->slot].chunks[purpose][tick->turn];
        bt_executable_set_closing(chunk, tick->micro_batch == stage->feed.micro_batches - 1);
        BT_TRY(err, run_part(stage, chunk, tick->backward ? BT_AFTER_PAUSE : BT_BEFORE_PAUSE, err));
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
