#include "train/trainer.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/activity.h"
#include "base/clock.h"
#include "base/units.h"
#include "spec/budget.h"
#include "state/hardware.h"
#include "train/auto_micro_batch.h"
#include "train/schedule.h"

/* Keeps dropout's random numbers apart from others that the seed gives. */
enum { DROPOUT_STREAM = 0xd509 };

static bt_status prepare_reduction(bt_trainer *t, bt_error *err)
{
    if (!(t->batch_reports = calloc((size_t)t->world->size, sizeof *t->batch_reports)))
        return BT_OUT_OF_MEMORY(err);
    bt_metric_names names = {0};
    const bt_status listed =
        t->plan.update ? bt_metric_names_collect(&names, t->plan.update->graph, err) : BT_OK;
    t->has_update_metrics = names.count > 0;
    free(names.items);
    BT_TRY(err, listed);
    return bt_step_reduction_init(&t->reduction, t->world, t->plan.work[BT_TRAIN].metrics.count,
                                  err);
}

/* Pinning more than there is would have the kernel kill the job, with no word of why. */
static bt_status check_host_memory(const bt_trainer *t, double room, bt_error *err)
{
    const double needed = (double)bt_plan_memory_use(&t->plan).offloaded;
    if (needed <= room)
        return BT_OK;
    return BT_FAIL(
        err, BT_NO_MEMORY,
        "optimizer.offload needs %s of the host's memory for a rank, and %s is free: "
        "raise resources.memory, set optimizer.state to bf16, or shard with parallel.zero",
        bt_bytes_text(needed).text, bt_bytes_text(room).text);
}

static bt_status prepare(bt_trainer *t, bt_spec *spec, bool training, size_t room, double host_room,
                         bt_error *err)
{
    BT_TRY(err, bt_auto_micro_batch(spec, t->groups.mesh, training, room, err));
    BT_TRY(err, bt_plan_create(spec, t->groups.mesh, training, &t->plan, err));
    BT_TRY(err, check_host_memory(t, host_room, err));
    BT_TRY(err, bt_store_allocate(&t->plan.store, t->stage.device, err));
    const bt_type sums = {BT_I64, BT_DIMS({BT_CHECKSUM_CLASSES, BT_ROLE_NONE})};
    BT_TRY(err, bt_tensor_create(t->stage.device, sums, &t->checksums, err));
    BT_TRY(err,
           bt_tensor_create(t->stage.device, (bt_type){BT_I64, BT_SCALAR}, &t->gradient_sum, err));
    BT_TRY(err, prepare_reduction(t, err));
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
    const double host_room =
        bt_world_minimum(world, (double)bt_cpu_backend.free_bytes() / world->node_size);
    return bt_world_agree(world, prepare(t, spec, training, room, host_room, err), err);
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
    bt_prefetcher_stop(trainer->prefetcher);
    bt_step_reduction_release(&trainer->reduction);
    free(trainer->batch_reports);
    bt_rollouts_close(&trainer->rollouts);
    /* NCCL waits for the CUDA graphs that use it, so they are destroyed first. */
    bt_stage_release(&trainer->stage);
    bt_groups_close(&trainer->groups);
    bt_tensor_release(&trainer->checksums);
    bt_tensor_release(&trainer->gradient_sum);
    bt_plan_release(&trainer->plan);
    free(trainer);
}

static bt_status clear_arena(const bt_trainer *t, void *memory, size_t bytes, bt_error *err)
{
    return memory && bytes ? bt_device_clear(t->stage.device, memory, bytes, err) : BT_OK;
}

bt_status bt_trainer_clear(const bt_trainer *trainer, bt_error *err)
{
    BT_TRY(err, clear_arena(trainer, trainer->stage.scratch,
                            trainer->plan.arena_bytes[BT_ARENA_SCRATCH], err));
    for (size_t stash = 0; stash < bt_plan_stashes(&trainer->plan); stash++)
        BT_TRY(err, clear_arena(trainer, trainer->stage.stashes[stash].kept,
                                bt_plan_stash_bytes(&trainer->plan, stash), err));
    return bt_store_clear(&trainer->plan.store, err);
}

/* Turns a count's sum over all ranks into its sum over the data and context ranks. Tensor and
 * pipeline ranks all read the same rows. */
static double count_once(const bt_trainer *t, double sum)
{
    const int *sizes = t->groups.mesh.sizes;
    return sum / sizes[BT_AXIS_TENSOR] / sizes[BT_AXIS_PIPELINE];
}

/* In one collective, unless a rank has failed: agrees that every rank's loader holds its batch, and
 * gives the batch's normalizer. After rollouts, every rank runs as many micro-batches as the
 * fullest needs, since each has collectives. */
static bt_status agree_on_batch(bt_trainer *t, bt_status loaded, double *normalizer, bt_error *err)
{
    bt_batch_loader *loader = &t->stage.loader;
    const bt_batch_report own = {loader->counts[t->plan.normalizer], loader->first_micro_batch,
                                 loaded != BT_OK, t->rollouts.reward_failed};
    bt_activity_note(BT_ACTIVITY_WAITING);
    bt_world_gather(t->world, &own, t->batch_reports, sizeof own);
    bool has_failed = false;
    double sum = 0;
    for (int rank = 0; rank < t->world->size; rank++) {
        const bt_batch_report *report = &t->batch_reports[rank];
        sum += report->normalizer;
        loader->first_micro_batch = BT_MIN(loader->first_micro_batch, report->first_micro_batch);
        t->rollouts.reward_failed |= report->reward_failed;
        has_failed |= report->has_failed;
    }
    *normalizer = count_once(t, sum);
    return has_failed ? bt_world_agree(t->world, loaded, err) : BT_OK;
}

static uint64_t dropout_key(const bt_trainer *t)
{
    return bt_random_key((uint64_t)t->spec->seed, DROPOUT_STREAM);
}

static bt_status roll_out(bt_trainer *t, bt_dataset *dataset, bt_error *err)
{
    bt_batch_loader *loader = &t->stage.loader;
    const int64_t first = t->position.samples;
    bt_batch_loader_seed_rows(loader, first, dropout_key(t));
    BT_TRY(err, bt_store_gather(&t->plan.store, &t->groups, err));
    BT_TRY(err, bt_rollouts_run(&t->rollouts, dataset, true, first, INT64_MAX, loader, err));
    return bt_dataset_check_unchanged(dataset, false, err);
}

/* The prefetcher stops at the end of the phase, where the batch or the mix may change. */
static bt_status restart_prefetcher(bt_trainer *t, bt_dataset *dataset, bt_error *err)
{
    const bt_spec_train *train = &t->spec->train;
    const int64_t step = t->position.step;
    const int64_t end = BT_MIN(bt_phase_after(train, step).end, train->steps);
    const bt_prefetch_range range = {dataset, t->position.samples, train->batch,
                                     BT_MAX(end - step, 1), dropout_key(t)};
    bt_activity_note(BT_ACTIVITY_READING);
    bt_prefetcher_stop(t->prefetcher);
    return bt_prefetcher_start(&t->stage.loader, range, &t->prefetcher, err);
}

static bt_status fetch_batch(bt_trainer *t, bt_dataset *dataset, bt_error *err)
{
    double count;
    if (!bt_prefetcher_is_at(t->prefetcher, t->position.samples))
        BT_TRY(err, restart_prefetcher(t, dataset, err));
    BT_TRY(err, bt_prefetcher_await(t->prefetcher, t->plan.normalizer, &count, err));
    return bt_prefetcher_take(t->prefetcher, &t->stage.loader, err);
}

/* In a steady step, the reduction of the step before has agreed on the batch. */
static bt_status load_batch(bt_trainer *t, bt_dataset *dataset, double *normalizer, bt_error *err)
{
    const bool is_agreed =
        t->next_batch_is_agreed && bt_prefetcher_is_at(t->prefetcher, t->position.samples);
    t->next_batch_is_agreed = false;
    *normalizer = t->next_normalizer;
    if (is_agreed)
        return bt_prefetcher_take(t->prefetcher, &t->stage.loader, err);
    const bt_status loaded = (t->spec->data.of_prompts ? roll_out : fetch_batch)(t, dataset, err);
    return agree_on_batch(t, loaded, normalizer, err);
}

/* Reads the clocks. With `counts`, the time since the last reading was part of a step. */
static void take_times(bt_trainer *t, bool counts)
{
    bt_activity_note("timing a step");
    const bt_time_spent spent = bt_activity_time_spent();
    const bt_rank_times now = {1e3 * bt_clock_seconds(), 1e3 * spent.waiting, 1e3 * spent.reading};
    if (counts) {
        t->unreported_times.step_ms += now.step_ms - t->clock.step_ms;
        t->unreported_times.waiting_ms += now.waiting_ms - t->clock.waiting_ms;
        t->unreported_times.data_ms += now.data_ms - t->clock.data_ms;
    }
    t->clock = now;
}

static void copy_numbers(double *to, const double *from, size_t count)
{
    if (count)
        memcpy(to, from, count * sizeof *to);
}

/* A next batch that cannot be read does not fail this step. The next step reports it. */
static void add_next_batch(const bt_trainer *t, bt_step_sums *sums)
{
    sums->lacks_next_batch =
        !bt_prefetcher_is_at(t->prefetcher, t->position.samples + t->spec->train.batch) ||
        bt_prefetcher_await(t->prefetcher, t->plan.normalizer, &sums->next_normalizer,
                            &(bt_error){0}) != BT_OK;
}

static bt_status add_results(bt_trainer *t, bt_outcome *out, bt_error *err)
{
    const bt_metric_sums *metrics = &t->stage.metrics[BT_TRAIN];
    bt_step_sums *sums = t->reduction.sums;
    bt_activity_note("waiting for the device");
    float loss;
    uint64_t sum = t->last_gradient_sum;
    BT_TRY(err, bt_tensor_read(&t->stage.loss, &loss, err));
    if (t->world->size > 1)
        BT_TRY(err, bt_tensor_read(&t->gradient_sum, &sum, err));
    out->fingerprint = bt_float_bits(loss) + (uint32_t)(sum - t->last_gradient_sum);
    t->last_gradient_sum = sum;
    sums->loss = loss;
    sums->has_update_metrics = t->has_update_metrics;
    copy_numbers(sums->rollouts, t->rollouts.sums, BT_ROLLOUT_SUMS);
    bt_metric_sums_forget(metrics);
    BT_TRY(err, bt_metric_sums_read(metrics, err));
    copy_numbers(t->reduction.metrics, metrics->sums, metrics->names->count);
    return BT_OK;
}

static bt_status reduce_step(bt_trainer *t, bt_outcome *out, bt_error *err)
{
    const bt_step_reduction *reduction = &t->reduction;
    const bt_metric_sums *metrics = &t->stage.metrics[BT_TRAIN];
    bt_step_sums *sums = reduction->sums;
    bt_step_reduction_clear(reduction);
    add_next_batch(t, sums);
    BT_TRY(err, add_results(t, out, err));
    const bt_step_flags own = t->flags.poll ? t->flags.poll(t->flags.context) : (bt_step_flags){0};
    for (bt_step_flag flag = 0; flag < BT_STEP_FLAG_COUNT; flag++)
        sums->flags[flag] = own.raised[flag];
    take_times(t, true);
    reduction->ranks[t->world->rank] = t->unreported_times;
    t->unreported_times = (bt_rank_times){0};

    bt_step_reduction_run(reduction, t->world);

    out->loss = sums->loss;
    out->ranks = reduction->ranks;
    for (bt_step_flag flag = 0; flag < BT_STEP_FLAG_COUNT; flag++)
        out->flags.raised[flag] = sums->flags[flag] > 0;
    t->next_batch_is_agreed = sums->lacks_next_batch == 0;
    t->next_normalizer = count_once(t, sums->next_normalizer);
    copy_numbers(t->rollouts.sums, sums->rollouts, BT_ROLLOUT_SUMS);
    copy_numbers(metrics->sums, reduction->metrics, metrics->names->count);
    return BT_OK;
}

/* Under model parallelism or ZeRO, the ranks' losses cannot say which of them is at fault. Their
 * state can, until an update spreads NaN over all of it, so they check the loss before the
 * update. */
static bool reduces_before_update(const bt_trainer *t)
{
    const bt_mesh *mesh = &t->groups.mesh;
    return mesh->sizes[BT_AXIS_DATA] < t->world->size || mesh->zero > 0 || mesh->expert > 1;
}

static bt_status launch_step(bt_trainer *t, double scale, bt_outcome *out, bt_error *err)
{
    const bt_hook *hook = &t->before_update;
    int64_t step = t->position.step + 1;
    bt_activity_note("launching a step");
    BT_TRY(err, bt_stage_run(&t->stage, BT_TRAIN, scale, err));
    BT_TRY(err, bt_updater_prefetch(&t->stage.updater, err));
    if (t->world->size > 1)
        BT_TRY(err, bt_checksums_add_local_gradients(&t->plan.store, &t->gradient_sum, err));
    if (hook->call)
        BT_TRY(err, hook->call(hook->context, err));
    if (reduces_before_update(t))
        BT_TRY(err, reduce_step(t, out, err));
    if (!(out->updated = isfinite(out->loss)))
        return BT_OK;
    bt_activity_note("launching a step");
    BT_TRY(err, bt_updater_step(&t->stage.updater, t->spec, step, t->stage.profile, err));
    return reduces_before_update(t) ? BT_OK : reduce_step(t, out, err);
}

/* The metrics of a user's optimizer do not exist before the update, so there they need an
 * all-reduce of their own. */
static bt_status read_metrics(bt_trainer *t, bt_outcome *out, bt_error *err)
{
    const bt_stage *stage = &t->stage;
    const bt_metric_sums *metrics = &stage->metrics[BT_TRAIN];
    const size_t norms = t->plan.layer_norms.count;
    if (!stage->named)
        return BT_OK;
    BT_TRY(err, bt_updater_read_layer_norms(&stage->updater, stage->named, err));
    if (reduces_before_update(t) && t->reduction.sums->has_update_metrics > 0) {
        bt_metric_sums_forget(metrics);
        BT_TRY(err, bt_metric_sums_read(metrics, err));
        bt_activity_note(BT_ACTIVITY_WAITING);
        bt_metric_sums_reduce(metrics, t->world);
    }
    out->named = stage->named;
    out->named_count = norms + bt_metric_sums_finish(metrics, 1, stage->named + norms);
    out->named_count += bt_rollouts_take_metrics(&t->rollouts, stage->named + out->named_count);
    return BT_OK;
}

bt_status bt_trainer_step(bt_trainer *trainer, bt_dataset *dataset, bt_outcome *out, bt_error *err)
{
    bt_position *position = &trainer->position;
    take_times(trainer, false);
    /* Dividing by the whole step's normalizer makes the sum over micro-batches and ranks the
     * mean. */
    double normalizer;
    BT_TRY(err, load_batch(trainer, dataset, &normalizer, err));
    *out = (bt_outcome){.unmasked_labels = (int64_t)normalizer,
                        .lr = bt_learning_rate(trainer->spec, position->step + 1)};
    BT_TRY(err, launch_step(trainer, 1 / normalizer, out, err));

    bt_activity_note("waiting for the device");
    float grad_norm = NAN;
    if (out->updated) {
        BT_TRY(err, bt_tensor_read(&trainer->stage.updater.grad_norm, &grad_norm, err));
        BT_TRY(err, read_metrics(trainer, out, err));
    }
    out->grad_norm = grad_norm;
    take_times(trainer, true);
    position->step++;
    position->samples += trainer->spec->train.batch;
    position->tokens += trainer->spec->train.batch * bt_tokens_per_sample(trainer->spec);
    return BT_OK;
}

bt_status bt_trainer_peek(bt_trainer *trainer, bt_dataset *dataset, double *loss, bt_error *err)
{
    double normalizer;
    float own;
    BT_TRY(err, load_batch(trainer, dataset, &normalizer, err));
    BT_TRY(err, bt_stage_run(&trainer->stage, BT_EVALUATE, 1 / normalizer, err));
    bt_activity_note("waiting for the device");
    BT_TRY(err, bt_tensor_read(&trainer->stage.loss, &own, err));
    bt_activity_note(BT_ACTIVITY_WAITING);
    *loss = bt_world_sum(trainer->world, own);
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

static bt_status read_validation(bt_trainer *t, const bt_dataset *dataset, int64_t first,
                                 int64_t end, bt_error *err)
{
    bt_batch_loader *loader = &t->stage.loader;
    if (t->spec->data.of_prompts)
        BT_TRY(err, bt_store_gather(&t->plan.store, &t->groups, err));
    if (t->spec->data.of_prompts)
        return bt_rollouts_run(&t->rollouts, dataset, false, first, end, loader, err);
    bt_activity_note(BT_ACTIVITY_READING);
    BT_TRY(err, bt_batch_loader_read_validation(loader, dataset, first, end, err));
    return bt_batch_loader_upload_constants(loader, dataset, err);
}

/* The sums are over all ranks. */
static bt_status validate_samples(bt_trainer *t, const bt_dataset *dataset, bt_sample_range range,
                                  loss_sum *out, bt_error *err)
{
    const int64_t end = range.first + range.count;
    double own_loss = 0;
    for (int64_t first = range.first; first < end; first += t->spec->train.batch) {
        double normalizer;
        float loss;
        BT_TRY(err,
               agree_on_batch(t, read_validation(t, dataset, first, end, err), &normalizer, err));
        BT_TRY(err, bt_stage_run(&t->stage, BT_EVALUATE, 1, err));
        BT_TRY(err, bt_tensor_read(&t->stage.loss, &loss, err));
        BT_TRY(err, bt_metric_sums_read(&t->stage.metrics[BT_EVALUATE], err));
        own_loss += loss;
        out->normalizer += normalizer;
    }
    out->loss = bt_world_sum(t->world, own_loss);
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
    const bt_metric_sums *metrics = &trainer->stage.metrics[BT_EVALUATE];
    bt_metric_sums_reduce(metrics, trainer->world);
    out->named_count = bt_metric_sums_finish(metrics, 1 / all.normalizer, trainer->stage.named);
    if (!trainer->spec->data.of_prompts)
        return BT_OK;
    bt_world_sum_each(trainer->world, trainer->rollouts.sums, BT_ROLLOUT_SUMS);
    out->named_count +=
        bt_rollouts_take_metrics(&trainer->rollouts, trainer->stage.named + out->named_count);
    return BT_OK;
}
