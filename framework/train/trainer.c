#include "train/trainer.h"

#include <stdlib.h>

#include "base/activity.h"
#include "train/hardware.h"
#include "train/update.h"

/* Keeps dropout's random numbers apart from others that the seed gives. */
enum { DROPOUT_STREAM = 0xd509 };

static bt_status allocate(bt_trainer *t, bt_error *err)
{
    const bt_type scalar = {BT_F32, BT_SCALAR};
    const bt_type rates = {BT_F32, BT_DIMS({BT_ADAMW_RATES, BT_ROLE_NONE})};
    BT_TRY(err, bt_weights_allocate(&t->plan.weights, t->device, err));
    BT_TRY(err, bt_device_allocate(t->device, t->plan.arena_bytes, &t->arena, err));
    BT_TRY(err, bt_feed_init(&t->feed, t->spec, t->world, t->device, err));
    BT_TRY(err, bt_tensor_create(t->device, scalar, &t->loss, err));
    BT_TRY(err, bt_tensor_create(t->device, scalar, &t->loss_scale, err));
    BT_TRY(err, bt_tensor_create(t->device, scalar, &t->grad_norm, err));
    return bt_tensor_create(t->device, rates, &t->rates, err);
}

static bt_status load_program(bt_trainer *t, bt_program_kind kind, bt_error *err)
{
    BT_TRY(err, bt_executable_create(t->plan.programs[kind], t->device, &t->group, t->arena,
                                     &t->executables[kind], err));
    bt_executable *e = t->executables[kind];
    if (kind == BT_PROGRAM_UPDATE) {
        BT_TRY(err, bt_executable_bind(e, "rates", BT_PORT_DATA, &t->rates, err));
        BT_TRY(err, bt_executable_bind(e, "grad_norm", BT_PORT_DATA, &t->grad_norm, err));
        return bt_update_bind(e, &t->plan.weights, err);
    }
    BT_TRY(err, bt_executable_bind(e, "loss", BT_PORT_DATA, &t->loss, err));
    BT_TRY(err, bt_executable_bind(e, "loss_scale", BT_PORT_DATA, &t->loss_scale, err));
    BT_TRY(err, bt_feed_bind(&t->feed, e, err));
    return bt_weights_bind(&t->plan.weights, e, err);
}

static bt_status prepare(bt_trainer *t, bt_spec *spec, bt_plan_request request, bt_error *err)
{
    BT_TRY(err, bt_plan_create(spec, request, &t->plan, err));
    BT_TRY(err, allocate(t, err));
    for (int kind = 0; kind < BT_PROGRAM_COUNT && t->plan.programs[kind]; kind++)
        BT_TRY(err, load_program(t, kind, err));
    return BT_OK;
}

static bt_status trainer_init(bt_trainer *t, bt_spec *spec, bool training, bt_error *err)
{
    if (training)
        BT_TRY(err, bt_group_open(t->world, t->device->backend->target, &t->group, err));
    bt_plan_request request = {t->world->size, training, bt_hardware_room(t->device, t->world)};
    return bt_world_agree(t->world, prepare(t, spec, request, err), err);
}

bt_status bt_trainer_create(bt_spec *spec, bt_world *world, bt_device *device, bool training,
                            bt_trainer **out, bt_error *err)
{
    *out = NULL;
    bt_trainer *trainer = calloc(1, sizeof *trainer);
    if (!trainer)
        return BT_OUT_OF_MEMORY(err);
    *trainer = (bt_trainer){.spec = spec, .world = world, .device = device};
    if (trainer_init(trainer, spec, training, err) != BT_OK) {
        bt_trainer_destroy(trainer);
        return err->status;
    }
    *out = trainer;
    return BT_OK;
}

void bt_trainer_destroy(bt_trainer *trainer)
{
    if (!trainer)
        return;
    /* NCCL waits for the CUDA graphs that use it, so they go first. */
    for (int kind = 0; kind < BT_PROGRAM_COUNT; kind++)
        bt_executable_destroy(trainer->executables[kind]);
    bt_group_close(&trainer->group);
    bt_feed_release(&trainer->feed);
    bt_plan_release(&trainer->plan);
    bt_tensor_release(&trainer->loss);
    bt_tensor_release(&trainer->loss_scale);
    bt_tensor_release(&trainer->rates);
    bt_tensor_release(&trainer->grad_norm);
    bt_device_free(trainer->device, trainer->arena);
    free(trainer);
}

static bt_status run_program(const bt_trainer *t, bt_program_kind kind, bt_error *err)
{
    if (t->profile)
        return bt_profile_run(t->profile, t->executables[kind], err);
    return bt_executable_run(t->executables[kind], err);
}

/* Leaves in t->loss the sum of this rank's losses, times `scale`. */
static bt_status run_micro_batches(const bt_trainer *t, bt_program_kind kind, double scale,
                                   bt_error *err)
{
    const float zero = 0, loss_scale = (float)scale;
    BT_TRY(err, bt_tensor_write(&t->loss, &zero, err));
    BT_TRY(err, bt_tensor_write(&t->loss_scale, &loss_scale, err));
    for (int64_t i = 0; i < t->feed.micro_batches; i++) {
        BT_TRY(err, bt_feed_upload(&t->feed, i, err));
        BT_TRY(err, run_program(t, kind, err));
    }
    return BT_OK;
}

static bt_status run_update(const bt_trainer *t, double lr, int64_t step, bt_error *err)
{
    float rates[BT_ADAMW_RATES];
    bt_adamw_rates(bt_adamw_settings_of(&t->spec->optimizer), lr, step, rates);
    BT_TRY(err, bt_tensor_write(&t->rates, rates, err));
    return run_program(t, BT_PROGRAM_UPDATE, err);
}

bt_status bt_trainer_step(bt_trainer *trainer, const bt_dataset *dataset, bt_outcome *out,
                          bt_error *err)
{
    bt_position *position = &trainer->position;
    uint64_t dropout_key = bt_random_key((uint64_t)trainer->spec->seed, DROPOUT_STREAM);
    bt_status read =
        bt_feed_read_train(&trainer->feed, dataset, position->samples, dropout_key, err);
    BT_TRY(err, bt_world_agree(trainer->world, read, err));

    /* Dividing by the whole step's count makes the sum of micro-batches and ranks the mean. */
    double targets = bt_world_sum(trainer->world, (double)trainer->feed.counted);
    double lr = bt_learning_rate(trainer->spec, position->step + 1);
    BT_TRY(err, run_micro_batches(trainer, BT_PROGRAM_LEARN, 1 / targets, err));
    BT_TRY(err, run_update(trainer, lr, position->step + 1, err));

    bt_activity_note("waiting for the device");
    float loss, grad_norm;
    BT_TRY(err, bt_tensor_read(&trainer->loss, &loss, err));
    BT_TRY(err, bt_tensor_read(&trainer->grad_norm, &grad_norm, err));
    *out = (bt_outcome){bt_world_sum(trainer->world, loss), (int64_t)targets, grad_norm, lr};
    position->step++;
    position->samples += trainer->spec->train.batch;
    return BT_OK;
}

bt_status bt_trainer_validate(bt_trainer *trainer, const bt_dataset *dataset, int64_t batches,
                              bt_outcome *out, bt_error *err)
{
    int64_t batch = trainer->spec->train.batch, end = bt_dataset_validation_samples(dataset);
    if (batches > 0 && batches <= end / batch)
        end = batches * batch;
    double loss_sum = 0, targets = 0;
    for (int64_t first = 0; first < end; first += batch) {
        bt_status read = bt_feed_read_validation(&trainer->feed, dataset, first, end, err);
        BT_TRY(err, bt_world_agree(trainer->world, read, err));
        float loss;
        BT_TRY(err, run_micro_batches(trainer, BT_PROGRAM_EVALUATE, 1, err));
        BT_TRY(err, bt_tensor_read(&trainer->loss, &loss, err));
        loss_sum += loss;
        targets += (double)trainer->feed.counted;
    }
    loss_sum = bt_world_sum(trainer->world, loss_sum);
    targets = bt_world_sum(trainer->world, targets);
    *out = (bt_outcome){.loss = loss_sum / targets, .targets = (int64_t)targets};
    return BT_OK;
}
