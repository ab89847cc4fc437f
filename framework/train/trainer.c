#include "train/trainer.h"

#include <math.h>
#include <stdlib.h>

#include "base/activity.h"
#include "state/hardware.h"
#include "train/auto_micro_batch.h"
#include "train/schedule.h"

/* Keeps dropout's random numbers apart from others that the seed gives. */
enum { DROPOUT_STREAM = 0xd509 };

static bt_status prepare(bt_trainer *t, bt_spec *spec, bool training, size_t room, bt_error *err)
{
    BT_TRY(err, bt_auto_micro_batch(spec, t->groups.mesh, training, room, err));
    BT_TRY(err, bt_plan_create(spec, t->groups.mesh, training, &t->plan, err));
    BT_TRY(err, bt_store_allocate(&t->plan.store, t->stage.device, err));
    const bt_type sums = {BT_I64, BT_DIMS({BT_CHECKSUM_CLASSES, BT_ROLE_NONE})};
    BT_TRY(err, bt_tensor_create(t->stage.device, sums, &t->checksums, err));
    BT_TRY(err,
           bt_tensor_create(t->stage.device, (bt_type){BT_I64, BT_SCALAR}, &t->gradient_sum, err));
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

static bt_status open_rollouts(bt_trainer *t, const bt_tokenizer *tokenizer, bt_error *err)
{
    const bt_decoder_source source = {.store = &t->plan.store,
                                      .memory = t->stage.scratch,
                                      .bytes = t->plan.arena_bytes[BT_ARENA_SCRATCH]};
    return bt_rollouts_open(&t->rollouts, t->spec, bt_rows_per_rank(t->spec, &t->plan.mesh), source,
                            tokenizer, t->stage.device, err);
}

bt_status bt_trainer_create(bt_spec *spec, bt_world *world, bt_device *device,
                            const bt_tokenizer *tokenizer, bool training, bt_trainer **out,
                            bt_error *err)
{
    *out = NULL;
    bt_trainer *trainer = calloc(1, sizeof *trainer);
    if (!trainer)
        return BT_OUT_OF_MEMORY(err);
    *trainer = (bt_trainer){.spec = spec,
                            .world = world,
                            .stage = {&trainer->plan, device, .groups = &trainer->groups}};
    if (trainer_init(trainer, spec, training, err) != BT_OK ||
        (spec->data.of_prompts &&
         bt_world_agree(world, open_rollouts(trainer, tokenizer, err), err) != BT_OK)) {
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
    bt_rollouts_close(&trainer->rollouts);
    /* NCCL waits for the CUDA graphs that use it, so they are destroyed first. */
    bt_stage_release(&trainer->stage);
    bt_groups_close(&trainer->groups);
    bt_tensor_release(&trainer->checksums);
    bt_tensor_release(&trainer->gradient_sum);
    bt_plan_release(&trainer->plan);
    free(trainer);
}

static bt_status clear_arena(const bt_trainer *t, void *memory, bt_arena arena, bt_error *err)
{
    size_t bytes = t->plan.arena_bytes[arena];
    return memory && bytes ? bt_device_clear(t->stage.device, memory, bytes, err) : BT_OK;
}

bt_status bt_trainer_clear(const bt_trainer *trainer, bt_error *err)
{
    BT_TRY(err, clear_arena(trainer, trainer->stage.scratch, BT_ARENA_SCRATCH, err));
    for (int stash = 0; stash < trainer->plan.stashes; stash++)
        BT_TRY(err, clear_arena(trainer, trainer->stage.stashes[stash].kept, BT_ARENA_KEPT, err));
    return bt_store_clear(&trainer->plan.store, err);
}

/* Sums a count over the data and context ranks. Tensor and pipeline ranks all read the same
 * rows. */
static double count_of_all_ranks(const bt_trainer *t, double own)
{
    const int *sizes = t->groups.mesh.sizes;
    return bt_world_sum(t->world, own) / sizes[BT_AXIS_TENSOR] / sizes[BT_AXIS_PIPELINE];
}

static double own_normalizer(const bt_trainer *t)
{
    return t->stage.loader.counts[t->plan.normalizer];
}

/* Every rank runs as many micro-batches as the fullest needs, since each has collectives. */
static bt_status roll_out(bt_trainer *t, const bt_dataset *dataset, bool training, int64_t first,
                          int64_t end, bt_error *err)
{
    bt_batch_loader *loader = &t->stage.loader;
    bt_status status = bt_rollouts_run(&t->rollouts, dataset, training, first, end, loader, err);
    bt_activity_note(BT_ACTIVITY_WAITING);
    loader->first_micro_batch =
        (int64_t)bt_world_minimum(t->world, (double)loader->first_micro_batch);
    t->rollouts.reward_failed = bt_world_sum(t->world, t->rollouts.reward_failed) > 0;
    return status;
}

static bt_status read_batch(bt_trainer *t, const bt_dataset *dataset, bt_error *err)
{
    uint64_t dropout_key = bt_random_key((uint64_t)t->spec->seed, DROPOUT_STREAM);
    if (!t->spec->data.of_prompts)
        return bt_batch_loader_read_train(&t->stage.loader, dataset, t->position.samples,
                                          dropout_key, err);
    bt_batch_loader_seed_rows(&t->stage.loader, t->position.samples, dropout_key);
    return roll_out(t, dataset, true, t->position.samples, INT64_MAX, err);
}

static bt_status sum_loss(bt_trainer *t, bt_outcome *out, bt_error *err)
{
    bt_activity_note("waiting for the device");
    float loss;
    uint64_t sum = t->last_gradient_sum;
    BT_TRY(err, bt_tensor_read(&t->stage.loss, &loss, err));
    if (t->world->size > 1)
        BT_TRY(err, bt_tensor_read(&t->gradient_sum, &sum, err));
    out->fingerprint = bt_float_bits(loss) + (uint32_t)(sum - t->last_gradient_sum);
    t->last_gradient_sum = sum;
    bt_activity_note(BT_ACTIVITY_WAITING);
    out->loss = bt_world_sum(t->world, loss);
    return BT_OK;
}

/* Under model parallelism or ZeRO, the ranks' losses cannot say which of them is at fault. Their
 * state can, until an update spreads NaN over all of it, so they check the loss before the
 * update. */
static bool sums_loss_before_update(const bt_trainer *t)
{
    const bt_mesh *mesh = &t->groups.mesh;
    return mesh->sizes[BT_AXIS_DATA] < t->world->size || mesh->zero > 0 || mesh->expert > 1;
}

static bt_status launch_step(bt_trainer *t, double scale, bt_outcome *out, bool *has_loss,
                             bt_error *err)
{
    const bt_hook *hook = &t->before_update;
    int64_t step = t->position.step + 1;
    bt_activity_note("launching a step");
    BT_TRY(err, bt_stage_run(&t->stage, BT_TRAIN, scale, err));
    if (t->world->size > 1)
        BT_TRY(err, bt_checksums_add_local_gradients(&t->plan.store, &t->gradient_sum, err));
    if (hook->call)
        BT_TRY(err, hook->call(hook->context, err));
    if ((*has_loss = sums_loss_before_update(t)))
        BT_TRY(err, sum_loss(t, out, err));
    if (!(out->updated = isfinite(out->loss)))
        return BT_OK;
    bt_activity_note("launching a step");
    return bt_updater_step(&t->stage.updater, t->spec, step, err);
}

static bt_status read_metrics(bt_trainer *t, bt_outcome *out, bt_error *err)
{
    const bt_stage *stage = &t->stage;
    const size_t norms = t->plan.layer_norms.count;
    if (!stage->named)
        return BT_OK;
    BT_TRY(err, bt_updater_read_layer_norms(&stage->updater, stage->named, err));
    BT_TRY(err, bt_metric_sums_read(&stage->metrics[BT_TRAIN], err));
    out->named = stage->named;
    out->named_count =
        norms + bt_metric_sums_finish(&stage->metrics[BT_TRAIN], t->world, 1, stage->named + norms);
    out->named_count +=
        bt_rollouts_take_metrics(&t->rollouts, t->world, stage->named + out->named_count);
    return BT_OK;
}

bt_status bt_trainer_step(bt_trainer *trainer, bt_dataset *dataset, bt_outcome *out, bt_error *err)
{
    bt_position *position = &trainer->position;
    bt_status read = read_batch(trainer, dataset, err);
    if (read == BT_OK)
        read = bt_dataset_check_unchanged(dataset, false, err);
    BT_TRY(err, bt_world_agree(trainer->world, read, err));

    /* Dividing by the whole step's normalizer makes the sum over micro-batches and ranks the
     * mean. */
    double normalizer = count_of_all_ranks(trainer, own_normalizer(trainer));
    *out = (bt_outcome){.unmasked_labels = (int64_t)normalizer,
                        .lr = bt_learning_rate(trainer->spec, position->step + 1)};
    bool has_loss = false;
    BT_TRY(err, launch_step(trainer, 1 / normalizer, out, &has_loss, err));

    bt_activity_note("waiting for the device");
    float grad_norm = NAN;
    if (out->updated) {
        BT_TRY(err, bt_tensor_read(&trainer->stage.updater.grad_norm, &grad_norm, err));
        BT_TRY(err, read_metrics(trainer, out, err));
    }
    out->grad_norm = grad_norm;
    if (!has_loss)
        BT_TRY(err, sum_loss(trainer, out, err));
    position->step++;
    position->samples += trainer->spec->train.batch;
    position->tokens += trainer->spec->train.batch * bt_tokens_per_sample(trainer->spec);
    return BT_OK;
}

bt_status bt_trainer_peek(bt_trainer *trainer, const bt_dataset *dataset, double *loss,
                          bt_error *err)
{
    BT_TRY(err, bt_world_agree(trainer->world, read_batch(trainer, dataset, err), err));
    double normalizer = count_of_all_ranks(trainer, own_normalizer(trainer));
    bt_outcome outcome;
    BT_TRY(err, bt_stage_run(&trainer->stage, BT_EVALUATE, 1 / normalizer, err));
    BT_TRY(err, sum_loss(trainer, &outcome, err));
    *loss = outcome.loss;
    return BT_OK;
}

bt_status bt_trainer_checksums(const bt_trainer *trainer, bt_checksums *out, bt_error *err)
{
    bt_activity_note("taking checksums");
    return bt_checksums_take(&trainer->plan.store, &trainer->checksums, out, err);
}

typedef struct {
    double loss, normalizer;
} loss_sum;

/* The sums are over all ranks. */
static bt_status validate_samples(bt_trainer *t, const bt_dataset *dataset, bt_sample_range range,
                                  loss_sum *out, bt_error *err)
{
    const int64_t end = range.first + range.count;
    loss_sum own = {0};
    for (int64_t first = range.first; first < end; first += t->spec->train.batch) {
        bt_status read =
            t->spec->data.of_prompts
                ? roll_out(t, dataset, false, first, end, err)
                : bt_batch_loader_read_validation(&t->stage.loader, dataset, first, end, err);
        BT_TRY(err, bt_world_agree(t->world, read, err));
        float loss;
        BT_TRY(err, bt_stage_run(&t->stage, BT_EVALUATE, 1, err));
        BT_TRY(err, bt_tensor_read(&t->stage.loss, &loss, err));
        BT_TRY(err, bt_metric_sums_read(&t->stage.metrics[BT_EVALUATE], err));
        own.loss += loss;
        own.normalizer += own_normalizer(t);
    }
    out->loss = bt_world_sum(t->world, own.loss);
    out->normalizer = count_of_all_ranks(t, own.normalizer);
    return BT_OK;
}

bt_status bt_trainer_validate(bt_trainer *trainer, const bt_dataset *dataset, int64_t batches,
                              bt_outcome *out, bt_error *err)
{
    const bt_spec_data *data = &trainer->spec->data;
    /* The samples stay the same when a phase changes the batch, so the curve has no jump. */
    const int64_t batch = trainer->spec->train.first_batch;
    loss_sum all = {0};
    for (size_t i = 0; i < BT_MAX(data->set_count, 1); i++) {
        bt_sample_range range = bt_dataset_validation_set(dataset, i);
        if (batches > 0 && batches <= range.count / batch)
            range.count = batches * batch;
        loss_sum set = {0};
        BT_TRY(err, validate_samples(trainer, dataset, range, &set, err));
        if (data->set_count)
            trainer->set_losses[i] =
                (bt_named_metric){data->sets[i].name, set.loss / set.normalizer};
        all.loss += set.loss;
        all.normalizer += set.normalizer;
    }
    *out = (bt_outcome){.loss = all.loss / all.normalizer,
                        .unmasked_labels = (int64_t)all.normalizer,
                        .named = trainer->stage.named};
    out->named_count = bt_metric_sums_finish(&trainer->stage.metrics[BT_EVALUATE], trainer->world,
                                             1 / all.normalizer, trainer->stage.named);
    if (trainer->spec->data.of_prompts)
        out->named_count += bt_rollouts_take_metrics(&trainer->rollouts, trainer->world,
                                                     trainer->stage.named + out->named_count);
    return BT_OK;
}
