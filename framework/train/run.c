#include "train/run.h"

#include <inttypes.h>
#include <math.h>

#include "base/activity.h"
#include "base/clock.h"
#include "base/log.h"
#include "train/checkpoint/history.h"
#include "train/hardware.h"
#include "train/progress.h"

/* By then the device is warm, and its clock has settled. */
enum { PROFILED_STEP = 8 };

/* So long before a checkpoint, its host memory is set up. */
enum { PREPARATION_SECONDS = 45 };

typedef struct {
    const bt_run_options *options;
    bt_run_result *result;
    bt_job job;
    bool leads;           /* this is the first rank */
    bt_run_folder folder; /* open on the first rank; the others know its attempt */
    int attempt;
    bt_progress progress;
    bt_saver *saver;
    bt_trash trash;
    int64_t end, saved_step, saving_step; /* the last two may be BT_NEVER */
    double saved_at;
    bool has_spare_checkpoints;
} run;

/* Evaluates `call` on the first rank alone, and gives every rank its status. */
#define ON_FIRST_RANK(r, err, call) bt_world_agree((r)->job.world, (r)->leads ? (call) : BT_OK, err)

static bool any_rank(const run *r, bool condition)
{
    return bt_world_sum(r->job.world, condition) > 0;
}

static bool is_due(int64_t step, int64_t every)
{
    return every > 0 && step % every == 0;
}

static bt_status finish_saving(run *r, bt_error *err)
{
    int64_t step = r->saving_step;
    if (step == BT_NEVER)
        return BT_OK;
    r->saving_step = BT_NEVER;
    bt_path folder = bt_checkpoint_path(r->job.spec->output, step);
    if (bt_saver_finish(r->saver, folder.text, err) != BT_OK)
        return bt_error_prefix(err, "cannot save step %" PRId64, step);
    r->saved_step = step;
    r->has_spare_checkpoints = true;
    bt_log(BT_LOG_INFO, "saved %s", folder.text);
    if (r->leads)
        r->options->on_checkpoint(r->options->listener, step);
    return BT_OK;
}

static bt_status await_room(run *r, bt_error *err)
{
    return ON_FIRST_RANK(r, err, bt_trash_await_empty(&r->trash, err));
}

static bt_status begin_saving(run *r, bt_error *err)
{
    BT_TRY(err, finish_saving(r, err));
    BT_TRY(err, await_room(r, err));
    BT_TRY(err, ON_FIRST_RANK(r, err, bt_run_folder_sync(&r->folder, err)));
    int64_t step = r->job.trainer->position.step;
    bt_path staging = bt_attempt_path(r->job.spec->output, r->attempt, "staging");
    if (bt_saver_begin(r->saver, staging.text, err) != BT_OK)
        return bt_error_prefix(err, "cannot save step %" PRId64, step);
    r->saving_step = step;
    r->saved_at = bt_clock_seconds();
    return BT_OK;
}

/* The run's last checkpoint has no training to go on beside it. */
static bool checkpoint_is_near(const run *r, const bt_metrics *metrics)
{
    const bt_spec_checkpoint *policy = &r->job.spec->checkpoint;
    double step_seconds = metrics->step_ms / 1e3;
    double steps = policy->every_steps > 0
                       ? (double)(bt_round_up(metrics->step, policy->every_steps) - metrics->step)
                       : (r->saved_at + policy->every_seconds - bt_clock_seconds()) / step_seconds;
    return (double)metrics->step + steps < (double)r->end &&
           steps * step_seconds < PREPARATION_SECONDS;
}

static bt_status prune(run *r, bt_error *err)
{
    const bt_spec *spec = r->job.spec;
    if (!r->has_spare_checkpoints)
        return BT_OK;
    r->has_spare_checkpoints = false;
    return ON_FIRST_RANK(r, err, bt_history_prune(spec->output, &spec->checkpoint, &r->trash, err));
}

static bt_status check_finite(run *r, const bt_metrics *metrics, bt_error *err)
{
    if (isfinite(metrics->loss + metrics->grad_norm + metrics->validation_loss))
        return BT_OK;
    BT_TRY(err, finish_saving(r, err));
    const char *what = !isfinite(metrics->loss)        ? "loss"
                       : !isfinite(metrics->grad_norm) ? "gradient"
                                                       : "validation loss";
    bt_path kept =
        r->saved_step == BT_NEVER
            ? bt_path_format("nothing was saved")
            : bt_path_format("the checkpoint of step %" PRId64 " is kept", r->saved_step);
    bt_status status =
        BT_FAIL(err, BT_FAILED,
                "the %s is not finite at step %" PRId64 ", so the run has stopped and "
                "%s: lower optimizer.lr, or raise optimizer.warmup",
                what, metrics->step, kept.text);
    return bt_world_agree(r->job.world, status, err);
}

static bt_status train_step(const run *r, bt_outcome *outcome, bt_error *err)
{
    const bt_job *job = &r->job;
    bt_trainer *trainer = job->trainer;
    int64_t profiled = BT_MIN(r->end, r->progress.first_step + PROFILED_STEP);
    if (!r->options->profile || !r->leads || trainer->position.step + 1 != profiled)
        return bt_trainer_step(trainer, job->dataset, outcome, err);

    bt_profile profile = {0};
    trainer->stage.profile = &profile;
    bt_status status = bt_trainer_step(trainer, job->dataset, outcome, err);
    trainer->stage.profile = NULL;
    if (status == BT_OK)
        status = bt_profile_report(&profile, job->device, bt_precision_of(job->spec),
                                   bt_path_format("%s/profile.json", job->spec->output).text, err);
    bt_profile_release(&profile);
    return status;
}

static bt_status measure_step(run *r, bt_metrics *metrics, bt_error *err)
{
    const bt_job *job = &r->job;
    const bt_spec *spec = job->spec;
    bt_outcome outcome;
    bt_activity_note("beginning a step");
    bt_time_spent before = bt_activity_time_spent();
    double started = bt_clock_seconds();
    BT_TRY(err, train_step(r, &outcome, err));
    bt_activity_note("recording a step");
    double seconds = bt_clock_seconds() - started;
    bt_position position = job->trainer->position;
    *metrics = (bt_metrics){
        .step = position.step,
        .tokens = position.samples * spec->data.sequence,
        .memory_bytes = (int64_t)job->device->allocator.statistics.reserved,
        .loss = outcome.loss,
        .grad_norm = outcome.grad_norm,
        .lr = outcome.lr,
        .step_ms = 1e3 * seconds,
        .tokens_per_s = (double)(spec->train.batch * spec->data.sequence) / seconds,
        .waiting_ms = 1e3 * (bt_activity_time_spent().waiting - before.waiting),
        .data_ms = 1e3 * (bt_activity_time_spent().reading - before.reading),
        .validated =
            bt_dataset_validation_samples(job->dataset) > 0 &&
            (is_due(position.step, spec->eval.every) || position.step == spec->train.steps),
    };
    if (metrics->validated) {
        BT_TRY(err,
               bt_trainer_validate(job->trainer, job->dataset, spec->eval.batches, &outcome, err));
        metrics->validation_loss = outcome.loss;
    }
    return check_finite(r, metrics, err);
}

static bt_status advance(run *r, bt_error *err)
{
    const bt_spec_checkpoint *policy = &r->job.spec->checkpoint;
    bt_metrics metrics;
    BT_TRY(err, measure_step(r, &metrics, err));
    BT_TRY(err, ON_FIRST_RANK(r, err, bt_run_folder_record(&r->folder, &metrics, err)));
    r->result->last = metrics;
    r->result->step = metrics.step;
    bt_progress_step(&r->progress, &metrics);
    r->options->on_step(r->options->listener, &metrics);

    if (r->saving_step != BT_NEVER && !bt_saver_is_writing(r->saver))
        BT_TRY(err, finish_saving(r, err));
    if (checkpoint_is_near(r, &metrics))
        bt_saver_prepare(r->saver);
    /* Older checkpoints go only now that a step from the newest has stayed finite. */
    BT_TRY(err, prune(r, err));
    bool due = policy->every_steps > 0
                   ? is_due(metrics.step, policy->every_steps)
                   : any_rank(r, bt_clock_seconds() - r->saved_at >= policy->every_seconds);
    return due ? begin_saving(r, err) : BT_OK;
}

/* What was chosen before stays while the ranks do, so that the run keeps its bits. */
static bt_status settle_layout(run *r, bt_error *err)
{
    bt_spec *spec = r->job.spec;
    const bt_spec *stored = r->job.resuming ? r->job.start.spec : NULL;
    if (spec->layout != BT_SPEC_LAYOUT_AUTO)
        return BT_OK;
    spec->resources.ranks = r->job.world->size;
    if (stored && stored->layout == BT_SPEC_LAYOUT_AUTO &&
        stored->resources.ranks == spec->resources.ranks &&
        stored->train.batch == spec->train.batch)
        spec->parallel = stored->parallel;
    else
        BT_TRY(err, ON_FIRST_RANK(r, err, r->options->choose_layout(spec, err)));
    bt_world_broadcast(r->job.world, 0, &spec->parallel, sizeof spec->parallel);
    return BT_OK;
}

static bt_status begin(run *r, bt_error *err)
{
    bt_job *job = &r->job;
    BT_TRY(err, settle_layout(r, err));
    BT_TRY(err, bt_job_open_trainer(job, true, err));
    int64_t step = r->result->step;
    BT_TRY(err, ON_FIRST_RANK(
                    r, err, bt_history_set_aside_after(job->spec->output, step, r->attempt, err)));
    BT_TRY(err, ON_FIRST_RANK(r, err, bt_run_folder_begin(&r->folder, job->spec, step, err)));
    bt_checkpoint_source source = {job->trainer, job->tokenizer,
                                   bt_dataset_fingerprint(job->dataset), job->encoding};
    BT_TRY(err, bt_world_agree(job->world, bt_saver_create(source, &r->saver, err), err));
    r->progress = bt_progress_begin(job);
    r->saved_at = bt_clock_seconds();
    return r->options->on_begin(r->options->listener, job, r->attempt, err);
}

static bt_status train(run *r, bt_error *err)
{
    bt_job *job = &r->job;
    bt_run_result *result = r->result;
    BT_TRY(err, ON_FIRST_RANK(r, err, bt_run_folder_open(job->spec->output, &r->folder, err)));
    r->attempt = r->folder.attempt;
    bt_world_broadcast(job->world, 0, &r->attempt, sizeof r->attempt);
    r->trash.path = bt_attempt_path(job->spec->output, r->attempt, "trash");
    BT_TRY(err, bt_job_open_model(job, err));
    BT_TRY(err, bt_job_open_data(job, r->options->allow_change, err));

    if (job->resuming)
        r->saved_step = result->step = job->start.position.step;
    if (r->saved_step >= r->end) {
        bt_log(BT_LOG_INFO, "%s is already at step %" PRId64 ": raise %s to go on",
               job->spec->output, result->step,
               r->end == r->options->stop_at ? "--stop-at" : "train.steps");
        return BT_OK;
    }

    BT_TRY(err, begin(r, err));
    while (result->step < r->end &&
           !(result->interrupted = any_rank(r, *r->options->stop_requested)))
        BT_TRY(err, advance(r, err));
    if (r->saved_step != result->step && r->saving_step != result->step)
        BT_TRY(err, begin_saving(r, err));
    BT_TRY(err, finish_saving(r, err));
    BT_TRY(err, prune(r, err));
    return await_room(r, err);
}

bt_status bt_run(bt_spec *spec, bt_world *world, const bt_run_options *options,
                 bt_run_result *result, bt_error *err)
{
    *result = (bt_run_result){0};
    bool stops_early = options->stop_at != BT_NEVER && options->stop_at < spec->train.steps;
    run r = {
        .options = options,
        .result = result,
        .job = {.spec = spec, .world = world},
        .leads = world->rank == 0,
        .end = stops_early ? options->stop_at : spec->train.steps,
        .saved_step = BT_NEVER,
        .saving_step = BT_NEVER,
    };
    bt_status status = train(&r, err);
    /* A job that has made a step does fit, so another attempt may find the memory. */
    if (status == BT_NO_MEMORY && result->last.step > 0)
        status = err->status = BT_FAILED;
    (void)bt_trash_await_empty(&r.trash, &(bt_error){0});
    bt_saver_destroy(r.saver);
    bt_job_close(&r.job);
    bt_run_folder_close(&r.folder);
    return status;
}
