#include "train/updater.h"

#include <stdlib.h>

#include "device/progress.h"
#include "train/schedule.h"
#include "train/update.h"

static bt_status create_tensors(bt_updater *u, bt_error *err)
{
    bt_device *device = u->device;
    const int64_t norms = (int64_t)u->plan->layer_norms.count;
    const bt_type rates = {BT_F32, BT_DIMS({BT_ADAMW_RATES, BT_ROLE_NONE})};
    BT_TRY(err, bt_tensor_create(device, rates, &u->rates, err));
    BT_TRY(err, bt_tensor_create(device, (bt_type){BT_I64, BT_SCALAR}, &u->step, err));
    BT_TRY(err, bt_tensor_create(device, (bt_type){BT_F32, BT_SCALAR}, &u->grad_norm, err));
    const bt_type layer_norms = {BT_F32, BT_DIMS({norms, BT_ROLE_NONE})};
    return norms ? bt_tensor_create(device, layer_norms, &u->layer_norms, err) : BT_OK;
}

bt_status bt_updater_open(bt_updater *updater, void *scratch_arena, const bt_metric_sums *metrics,
                          bt_error *err)
{
    const bt_plan *plan = updater->plan;
    BT_TRY(err, create_tensors(updater, err));
    void *arenas[BT_ARENA_COUNT] = {[BT_ARENA_SCRATCH] = scratch_arena};
    BT_TRY(err, bt_executable_create(plan->update, updater->device, updater->groups, arenas,
                                     &updater->update, err));
    bt_executable *update = updater->update;
    BT_TRY(err, bt_executable_bind(update, "rates", BT_IO_DATA, &updater->rates, err));
    BT_TRY(err, bt_executable_bind(update, "step", BT_IO_DATA, &updater->step, err));
    BT_TRY(err, bt_executable_bind(update, "grad_norm", BT_IO_DATA, &updater->grad_norm, err));
    BT_TRY(err, bt_executable_bind(update, "layer_norms", BT_IO_DATA, &updater->layer_norms, err));
    BT_TRY(err, bt_metric_sums_bind(metrics, update, err));
    BT_TRY(err, bt_update_bind(update, &plan->store, err));
    return plan->store.offloads ? bt_offload_create(&plan->offload, &plan->store, scratch_arena,
                                                    update, &updater->offload, err)
                                : BT_OK;
}

void bt_updater_release(bt_updater *updater)
{
    bt_offload_destroy(updater->offload);
    bt_executable_destroy(updater->update);
    bt_tensor_release(&updater->rates);
    bt_tensor_release(&updater->step);
    bt_tensor_release(&updater->grad_norm);
    bt_tensor_release(&updater->layer_norms);
    *updater = (bt_updater){0};
}

static bt_status write_rates(const bt_updater *u, const bt_spec *spec, int64_t step, bt_error *err)
{
    float rates[BT_ADAMW_RATES];
    const bt_adamw_settings betas = {.beta1 = spec->optimizer.betas[0],
                                     .beta2 = spec->optimizer.betas[1]};
    bt_adamw_rates(betas, bt_learning_rate(spec, step), step, rates);
    BT_TRY(err, bt_tensor_write(&u->rates, rates, err));
    return bt_tensor_write(&u->step, &step, err);
}

bt_status bt_updater_prefetch(const bt_updater *updater, bt_error *err)
{
    return updater->offload ? bt_offload_prefetch(updater->offload, err) : BT_OK;
}

static bt_status run(const bt_updater *u, bt_profile *profile, bt_error *err)
{
    if (profile)
        return bt_profile_run(profile, u->update, BT_SEGMENT_FORWARD, err);
    BT_TRY(err, bt_executable_run(u->update, BT_SEGMENT_FORWARD, err));
    return bt_device_check(u->device, bt_progress_mark_program(&u->device->launch), err);
}

bt_status bt_updater_step(const bt_updater *updater, const bt_spec *spec, int64_t step,
                          bt_profile *profile, bt_error *err)
{
    BT_TRY(err, write_rates(updater, spec, step, err));
    if (updater->offload)
        BT_TRY(err, bt_offload_begin(updater->offload, err));
    BT_TRY(err, run(updater, profile, err));
    return updater->offload ? bt_offload_end(updater->offload, err) : BT_OK;
}

bt_status bt_updater_read_layer_norms(const bt_updater *updater, bt_named_metric *out,
                                      bt_error *err)
{
    const bt_metric_names *names = &updater->plan->layer_norms;
    if (names->count == 0)
        return BT_OK;
    float *values = calloc(names->count, sizeof *values);
    bt_status status =
        values ? bt_tensor_read(&updater->layer_norms, values, err) : BT_OUT_OF_MEMORY(err);
    for (size_t i = 0; values && i < names->count; i++)
        out[i] = (bt_named_metric){names->items[i].text, values[i]};
    free(values);
    return status;
}
