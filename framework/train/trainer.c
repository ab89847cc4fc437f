#include "train/trainer.h"

#include <stdlib.h>

#include "base/activity.h"
#include "train/fit.h"
#include "train/hardware.h"
#include "train/schedule.h"

/* Keeps dropout's random numbers apart from others that the seed gives. */
enum { DROPOUT_STREAM = 0xd509 };

static bt_status prepare(bt_trainer *t, bt_spec *spec, bool training, size_t room, bt_error *err)
{
    BT_TRY(err, bt_fit(spec, t->groups.mesh, training, room, err));
    BT_TRY(err, bt_plan_create(spec, t->groups.mesh, training, &t->plan, err));
    BT_TRY(err, bt_weights_allocate(&t->plan.weights, t->stage.device, err));
    return bt_stage_open(&t->stage, spec, err);
}

static bt_status trainer_init(bt_trainer *t, bt_spec *spec, bool training, bt_error *err)
{
    bt_world *world = t->world;
    bt_device *device = t->stage.device;
    bt_status arranged = training ? bt_spec_check_layout(spec, world->size, err) : BT_OK;
    BT_TRY(err, bt_world_agree(world, arranged, err));
    bt_mesh mesh = training ? bt_mesh_of(spec, world->size, world->rank) : BT_MESH_OF_ONE;
    BT_TRY(err, bt_groups_open(world, mesh, device->backend->target, &t->groups, err));
    size_t room = bt_hardware_room(device, world);
    return bt_world_agree(world, prepare(t, spec, training, room, err), err);
}

bt_status bt_trainer_create(bt_spec *spec, bt_world *world, bt_device *device, bool training,
                            bt_trainer **out, bt_error *err)
{
    *out = NULL;
    bt_trainer *trainer = calloc(1, sizeof *trainer);
    if (!trainer)
        return BT_OUT_OF_MEMORY(err);
    *trainer = (bt_trainer){.spec = spec,
                            .world = world,
                            .stage = {&trainer->plan, device, .groups = &trainer->groups}};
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
    bt_stage_release(&trainer->stage);
    bt_groups_close(&trainer->groups);
    bt_plan_release(&trainer->plan);
    free(trainer);
}

/* The ranks along the tensor axis and the pipeline all read the same rows. */
static double targets_of_all_ranks(const bt_trainer *t, double own)
{
    const int *sizes = t->groups.mesh.sizes;
    return bt_world_sum(t->world, own) / sizes[BT_AXIS_TENSOR] / sizes[BT_AXIS_PIPELINE];
}

bt_status bt_trainer_step(bt_trainer *trainer, const bt_dataset *dataset, bt_outcome *out,
                          bt_error *err)
{
    bt_position *position = &trainer->position;
    uint64_t dropout_key = bt_random_key((uint64_t)trainer->spec->seed, DROPOUT_STREAM);
    bt_status read =
        bt_feed_read_train(&trainer->stage.feed, dataset, position->samples, dropout_key, err);
    BT_TRY(err, bt_world_agree(trainer->world, read, err));

    /* Dividing by the whole step's count makes the sum of micro-batches and ranks the mean. */
    double targets = targets_of_all_ranks(trainer, trainer->stage.feed.counted);
    double lr = bt_learning_rate(trainer->spec, position->step + 1);
    bt_activity_note("launching a step");
    bool at_once = bt_stage_steps_at_once(&trainer->stage);
    BT_TRY(err, at_once ? BT_OK : bt_stage_run(&trainer->stage, BT_LEARN, 1 / targets, err));
    if (trainer->before_update.call)
        trainer->before_update.call(trainer->before_update.context);
    BT_TRY(err, at_once ? bt_stage_step(&trainer->stage, trainer->spec, position->step + 1,
                                        1 / targets, err)
                        : bt_stage_update(&trainer->stage, trainer->spec, position->step + 1, err));

    bt_activity_note("waiting for the device");
    float loss, grad_norm;
    BT_TRY(err, bt_tensor_read(&trainer->stage.loss, &loss, err));
    BT_TRY(err, bt_tensor_read(&trainer->stage.grad_norm, &grad_norm, err));
    bt_activity_note(BT_ACTIVITY_WAITING);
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
        bt_status read = bt_feed_read_validation(&trainer->stage.feed, dataset, first, end, err);
        BT_TRY(err, bt_world_agree(trainer->world, read, err));
        float loss;
        BT_TRY(err, bt_stage_run(&trainer->stage, BT_EVALUATE, 1, err));
        BT_TRY(err, bt_tensor_read(&trainer->stage.loss, &loss, err));
        loss_sum += loss;
        targets += trainer->stage.feed.counted;
    }
    loss_sum = bt_world_sum(trainer->world, loss_sum);
    targets = targets_of_all_ranks(trainer, targets);
    *out = (bt_outcome){.loss = loss_sum / targets, .targets = (int64_t)targets};
    return BT_OK;
}
