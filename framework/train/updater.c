#include "train/updater.h"

#include <stdlib.h>

#include "train/schedule.h"
#include "train/stage.h"
#include "train/update.h"

static bt_status create_tensors(bt_updater *u, bt_error *err)
{
    bt_device *device = u->stage->device;
    const int64_t norms = (int64_t)u->stage->plan->layer_norms.count;
    const bt_type rates = {BT_F32, BT_DIMS({BT_ADAMW_RATES, BT_ROLE_NONE})};
    BT_TRY(err, bt_tensor_create(device, rates, &u->rates, err));
    BT_TRY(err, bt_tensor_create(device, (bt_type){BT_I64, BT_SCALAR}, &u->step, err));
    BT_TRY(err, bt_tensor_create(device, (bt_type){BT_F32, BT_SCALAR}, &u->grad_norm, err));
    const bt_type layer_norms = {BT_F32, BT_DIMS({norms, BT_ROLE_NONE})};
    return norms ? bt_tensor_create(device, layer_norms, &u->layer_norms, err) : BT_OK;
}

bt_status bt_updater_open(bt_updater *updater, const bt_stage *stage, bt_error *err)
{
    *updater = (bt_updater){.stage = stage};
    BT_TRY(err, create_tensors(updater, err));
    void *arenas[BT_ARENA_COUNT] = {[BT_ARENA_SCRATCH] = stage->scratch};
    BT_TRY(err, bt_executable_create(stage->plan->update, stage->device, stage->groups, arenas,
                                     &updater->update, err));
    bt_executable *update = updater->update;
    BT_TRY(err, bt_executable_bind(update, "rates", BT_IO_DATA, &updater->rates, err));
    BT_TRY(err, bt_executable_bind(update, "step", BT_IO_DATA, &updater->step, err));
    BT_TRY(err, bt_executable_bind(update, "grad_norm", BT_IO_DATA, &updater->grad_norm, err));
    BT_TRY(err, bt_executable_bind(update, "layer_norms", BT_IO_DATA, &updater->layer_norms, err));
    BT_TRY(err, bt_metric_sums_bind(&stage->metrics[BT_TRAIN], update, err));
    return bt_update_bind(update, &stage->plan->store, err);
}

void bt_updater_release(bt_updater *updater)
{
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

bt_status bt_updater_step(const bt_updater *updater, const bt_spec *spec, int64_t step,
                          bt_error *err)
{
    BT_TRY(err, write_rates(updater, spec, step, err));
    return bt_stage_run_part(updater->stage, updater->update, BT_BEFORE_PAUSE, err);
}

bt_status bt_updater_read_layer_norms(const bt_updater *updater, bt_named_metric *out,
                                      bt_error *err)
{
    const bt_metric_names *names = &updater->stage->plan->layer_norms;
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
