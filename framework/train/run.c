#include "train/run.h"

#include <inttypes.h>
#include <math.h>

#include "base/activity.h"
#include "base/clock.h"
#include "base/log.h"
#include "spec/budget.h"
#include "state/hardware.h"
#include "train/job_binding.h"
#include "train/progress.h"
#include "train/recorder.h"
#include "train/recovery.h"
#include "train/run_files.h"

/* The step that --profile times. By then the device is warm, and its clock has settled. */
enum { PROFILED_STEP = 8 };

/* So long before a checkpoint, its pinned host memory is allocated. */
enum { PREPARATION_SECONDS = 45 };

typedef struct {
    const bt_run_options *options;
    bt_run_result *result;
    bt_job job;
    bt_run_folder folder;  /* open on the first rank; the others know its place */
    bt_recorder *recorder; /* on the first rank */
    bt_progress progress;  /* the recorder's thread updates it */
    bt_replay replay;
    bt_checkpointer checkpointer;
    bt_metric_list named; /* of the last step */
    int64_t phase_end;    /* the step after which the next phase begins */
    bool can_be_saved;    /* the trainer is between two steps, and its state is finite */
    bt_step_flags flags;  /* of the last step */
    bool flags_are_fresh; /* nothing slow has happened since they were polled */
} run;

#define ON_FIRST_RANK(r, err, call) BT_ON_FIRST_RANK((r)->job.world, err, call)

static bt_step_flags poll_flags(void *context)
{
    const run *r = context;
    const bt_spec_checkpoint *policy = &r->job.spec->checkpoint;
    const bt_checkpointer *checkpointer = &r->checkpointer;
    return (bt_step_flags){{
        [BT_STEP_STOP_REQUESTED] = *r->options->stop_requested,
        [BT_STEP_CHECKPOINT_DUE] =
            bt_clock_seconds() - checkpointer->begun_at >= policy->every_seconds,
        [BT_STEP_STILL_SAVING] =
            checkpointer->saving_step != BT_NEVER && bt_saver_is_writing(checkpointer->saver),
        [BT_STEP_RECORDING_FAILED] = bt_recorder_check(r->recorder, &(bt_error){0}) != BT_OK,
    }};
}

static bool stop_is_requested(const run *r)
{
    return r->flags_are_fresh ? r->flags.raised[BT_STEP_STOP_REQUESTED]
                              : bt_world_sum(r->job.world, *r->options->stop_requested) > 0;
}

/* It precedes all that is not a steady step. So no checkpoint is ahead of metrics.jsonl, the log
 * stays in order, and the listener is never called from two threads at once. */
static bt_status flush_records(run *r, bt_error *err)
{
    r->flags_are_fresh = false;
    return bt_world_agree(r->job.world, bt_recorder_flush(r->recorder, err), err);
}

static void on_recorded(void *context, const bt_metrics *metrics)
{
    run *r = context;
    bt_progress_step(&r->progress, metrics);
    r->options->on_step(r->options->listener, metrics);
}

static bool is_due(int64_t step, int64_t every)
{
    return every > 0 && step % every == 0;
}

static bt_status recover(run *r, bt_incident incident, int skips, bt_error *err)
{
    bt_recovery recovery;
    r->can_be_saved = false;
    BT_TRY(err, flush_records(r, err));
    bt_status status = bt_recover(&r->checkpointer, incident, skips, &recovery, err);
    r->result->diverged = recovery.diverged;
    r->result->culprit = recovery.culprit;
    if ((r->result->interrupted = recovery.interrupted))
        r->result->step = BT_MAX(r->checkpointer.saved_step, r->progress.first_step);
    return status;
}

/* finish_saving and begin_saving leave `can_be_saved` false if a request to stop has cut a replay
 * short. */
static bt_status finish_saving(run *r, bt_error *err)
{
    bt_incident incident;
    BT_TRY(err, flush_records(r, err));
    BT_TRY(err, bt_checkpointer_finish(&r->checkpointer, &incident, err));
    return incident.kind ? recover(r, incident, 0, err) : BT_OK;
}

static bt_status begin_saving(run *r, bt_error *err)
{
    BT_TRY(err, finish_saving(r, err));
    return r->can_be_saved && !r->options->saves_nothing
               ? bt_checkpointer_begin(&r->checkpointer, err)
               : BT_OK;
}

/* The run's last checkpoint does not count, since no training overlaps it. */
static bool checkpoint_is_near(const run *r, const bt_metrics *metrics)
{
    const bt_spec_checkpoint *policy = &r->job.spec->checkpoint;
    double step_seconds = metrics->step_ms / 1e3;
    double seconds_left = r->checkpointer.begun_at + policy->every_seconds - bt_clock_seconds();
    double steps = policy->every_steps > 0
                       ? (double)(bt_round_up(metrics->step, policy->every_steps) - metrics->step)
                       : seconds_left / step_seconds;
    return (double)metrics->step + steps < (double)r->result->end &&
           steps * step_seconds < PREPARATION_SECONDS;
}

/* Every rank runs the profiled step uncaptured, as NCCL needs all of them or none in CUDA graphs.
 */
static bt_status train_step(run *r, bt_outcome *outcome, bt_error *err)
{
    const bt_job *job = &r->job;
    bt_trainer *trainer = job->trainer;
    trainer->flags.poll = poll_flags;
    trainer->flags.context = r;
    int64_t profiled = BT_MIN(r->result->end, r->progress.first_step + PROFILED_STEP);
    if (!r->options->profile || trainer->position.step + 1 != profiled)
        return bt_trainer_step(trainer, job->dataset, outcome, err);

    bt_profile profile = {0};
    trainer->stage.profile = &profile;
    bt_status status = bt_trainer_step(trainer, job->dataset, outcome, err);
    trainer->stage.profile = NULL;
    bt_path trace = bt_path_format("%s/" BT_RUN_PROFILE_FILE, job->spec->output);
    if (status == BT_OK)
        status = flush_records(r, err);
    if (status == BT_OK)
        status = ON_FIRST_RANK(
            r, err,
            bt_profile_report(&profile, job->device, bt_precision_of(job->spec), trace.text, err));
    bt_profile_release(&profile);
    return status;
}

static bt_status check_finite(const run *r, const bt_metrics *metrics, bool updated,
                              bt_incident *incident, bt_error *err)
{
    incident->kind = !isfinite(metrics->loss)              ? BT_INCIDENT_LOSS
                     : !isfinite(metrics->grad_norm)       ? BT_INCIDENT_GRADIENT
                     : !isfinite(metrics->validation_loss) ? BT_INCIDENT_VALIDATION
                                                           : BT_INCIDENT_NONE;
    incident->step = metrics->step;
    incident->checksums_step = metrics->step - !updated;
    incident->has_checksums = !updated || incident->kind == BT_INCIDENT_VALIDATION;
    if (!incident->has_checksums)
        return BT_OK;
    return bt_world_agree(r->job.world,
                          bt_trainer_checksums(r->job.trainer, &incident->checksums, err), err);
}

static bt_status measure_step(run *r, bt_metrics *metrics, bt_incident *incident, bt_error *err)
{
    const bt_job *job = &r->job;
    const bt_spec *spec = job->spec;
    bt_outcome outcome;
    bt_activity_note("beginning a step");
    r->flags_are_fresh = true;
    double started = bt_clock_seconds();
    BT_TRY(err, train_step(r, &outcome, err));
    bt_activity_note("recording a step");
    double seconds = bt_clock_seconds() - started;
    bt_replay_record(&r->replay, &outcome);
    r->flags = outcome.flags;
    bt_position position = job->trainer->position;
    *metrics = (bt_metrics){
        .step = position.step,
        .tokens = position.tokens,
        .memory_bytes = (int64_t)job->device->allocator.statistics.reserved,
        .sample = job->trainer->rollouts.sample.items,
        .loss = outcome.loss,
        .grad_norm = outcome.grad_norm,
        .lr = outcome.lr,
        .step_ms = 1e3 * seconds,
        .tokens_per_s = (double)(spec->train.batch * bt_tokens_per_sample(spec)) / seconds,
        .ranks = outcome.ranks,
        .validated =
            isfinite(outcome.loss + outcome.grad_norm) &&
            bt_dataset_validation_samples(job->dataset) > 0 &&
            (is_due(position.step, spec->eval.every) || position.step == spec->train.steps),
    };
    bt_metric_list_clear(&r->named);
    BT_TRY(err, bt_metric_list_add(&r->named, "", outcome.named, outcome.named_count, err));
    if (metrics->validated) {
        bt_outcome validation = {0};
        r->flags_are_fresh = false;
        BT_TRY(err, bt_trainer_validate(job->trainer, job->dataset, spec->eval.batches, &validation,
                                        err));
        metrics->validation_loss = validation.loss;
        BT_TRY(err, bt_metric_list_add(&r->named, BT_SET_LOSS_PREFIX, job->trainer->set_losses,
                                       spec->data.set_count, err));
        BT_TRY(err, bt_metric_list_add(&r->named, "validation/", validation.named,
                                       validation.named_count, err));
    }
    metrics->named = r->named;
    return check_finite(r, metrics, outcome.updated, incident, err);
}

/* Takes the next step, with one batch after another if the spec says to skip those that diverge. */
static bt_status take_finite_step(run *r, bt_metrics *metrics, bt_error *err)
{
    r->can_be_saved = false;
    for (int skips = 0; !r->result->interrupted; skips++) {
        bt_incident incident = {0};
        BT_TRY(err, measure_step(r, metrics, &incident, err));
        metrics->skipped_batches = skips;
        if ((r->can_be_saved = !incident.kind))
            break;
        BT_TRY(err, recover(r, incident, skips, err));
    }
    return BT_OK;
}

static bt_status advance(run *r, bt_error *err)
{
    const bt_spec_checkpoint *policy = &r->job.spec->checkpoint;
    bt_checkpointer *checkpointer = &r->checkpointer;
    const bool *raised = r->flags.raised;
    bt_metrics metrics;
    BT_TRY(err, take_finite_step(r, &metrics, err));
    if (!r->can_be_saved)
        return BT_OK;
    r->result->last = metrics;
    r->result->last.named = (bt_metric_list){0};
    r->result->last.sample = NULL;
    r->result->last.ranks = NULL;
    r->result->step = metrics.step;
    bt_recorder_add(r->recorder, &metrics);
    if (raised[BT_STEP_RECORDING_FAILED])
        BT_TRY(err, ON_FIRST_RANK(r, err, bt_recorder_check(r->recorder, err)));

    if (checkpointer->saving_step != BT_NEVER && !raised[BT_STEP_STILL_SAVING])
        BT_TRY(err, finish_saving(r, err));
    if (!r->options->saves_nothing && checkpoint_is_near(r, &metrics))
        bt_saver_prepare(checkpointer->saver);
    /* Older checkpoints go only now that a step from the newest has stayed finite. */
    BT_TRY(err, bt_checkpointer_prune(checkpointer, true, err));
    bool due = policy->every_steps > 0 ? is_due(metrics.step, policy->every_steps)
                                       : raised[BT_STEP_CHECKPOINT_DUE];
    return due ? begin_saving(r, err) : BT_OK;
}

/* Resolves `parallel: auto`. On resume the earlier layout stays while the ranks and batch do, so
 * that the run keeps its bits. */
static bt_status settle_layout(run *r, bt_error *err)
{
    bt_spec *spec = r->job.spec;
    const bt_spec *stored = r->job.resuming ? r->job.start.spec : NULL;
    if (spec->layout != BT_SPEC_LAYOUT_AUTO)
        return BT_OK;
    spec->resources.ranks = r->job.world->size;
    if (stored && stored->layout == BT_SPEC_LAYOUT_AUTO &&
        stored->resources.ranks == spec->resources.ranks &&
        stored->train.batch == bt_largest_batch(&spec->train) &&
        bt_smallest_batch(&stored->train) == bt_smallest_batch(&spec->train))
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
    BT_TRY(err, ON_FIRST_RANK(r, err,
                              bt_history_clear_after(&r->folder.place, step, r->result->end, err)));
    BT_TRY(err, ON_FIRST_RANK(r, err, bt_run_folder_begin(&r->folder, job->spec, step, err)));
    BT_TRY(err, bt_replay_init(&r->replay, job, r->options->stop_requested, err));
    BT_TRY(err, bt_checkpointer_open(&r->checkpointer, err));
    r->progress = bt_progress_begin(job);
    r->phase_end = bt_phase_after(&job->spec->train, step).end;
    r->can_be_saved = true;
    BT_TRY(err, r->options->on_begin(r->options->listener, job, r->folder.place.attempt, err));
    const bt_recorder_settings recording = {&r->folder, job->world->size, on_recorded, r};
    return ON_FIRST_RANK(r, err, bt_recorder_start(recording, &r->recorder, err));
}

static bt_status check_for_vanished_checkpoints(const run *r, bt_error *err)
{
    const bt_job *job = &r->job;
    const char *output = job->spec->output;
    int64_t saved;
    BT_TRY(err, bt_run_folder_last_saved(&r->folder, &saved, err));
    if (saved >= 0 && (!job->resuming || job->branching))
        return BT_FAIL(
            err, BT_BAD_INPUT,
            "%s had reached a checkpoint at step %" PRId64 ", and now has none: restore "
            "its checkpoints, or to start over remove the folder or choose another output",
            output, saved);
    if (saved > job->start.position.step &&
        !bt_folder_exists(bt_checkpoint_path(output, saved).text))
        bt_log(BT_LOG_WARNING,
               "the checkpoint of step %" PRId64 " has gone, so the run goes back to step %" PRId64,
               saved, job->start.position.step);
    return bt_job_binding_check(job, err);
}

static bt_status report_nothing_to_do(const run *r, bt_error *err)
{
    const bt_spec_train *train = &r->job.spec->train;
    const char *limit = r->result->end == r->options->stop_at ? "--stop-at" : bt_budget_key(train);
    if (r->job.branching && train->budget_steps && r->result->end != r->options->stop_at)
        return BT_FAIL(err, BT_BAD_INPUT,
                       "train.from has read %" PRId64 " tokens, and a branch counts on from there, "
                       "so %s leaves it no step: raise that, or name the run in model.from to "
                       "count from 0",
                       r->job.start.position.tokens, limit);
    if (r->job.branching)
        return BT_FAIL(err, BT_BAD_INPUT,
                       "train.from is at step %" PRId64 ", and a branch counts on from there, so a "
                       "%s of %" PRId64 " leaves it no step: raise that, or name the run in "
                       "model.from to count from 0",
                       r->result->step, limit, r->result->end);
    bt_log(BT_LOG_INFO, "%s is already at step %" PRId64 ": raise %s to go on", r->job.spec->output,
           r->result->step, limit);
    return BT_OK;
}

/* No step follows a finished run's last checkpoint, so a finite loss on the next batch decides
 * whether the one before it may go. */
static bt_status prune_at_end(run *r, bt_error *err)
{
    bt_job *job = &r->job;
    double loss = NAN;
    if (job->spec->checkpoint.keep == 1 && r->result->step >= job->spec->train.steps &&
        bt_trainer_peek(job->trainer, job->dataset, &loss, err) != BT_OK) {
        if (!job->world->failure_is_shared)
            return err->status;
        job->world->failure_is_shared = false; /* a bad sample that the run never needed */
    }
    BT_TRY(err, bt_checkpointer_prune(&r->checkpointer, isfinite(loss), err));
    return bt_checkpointer_await_pruning(&r->checkpointer, err);
}

static bt_status save_present_step(run *r, bt_error *err)
{
    const bt_checkpointer *checkpointer = &r->checkpointer;
    int64_t step = r->result->step;
    if (r->can_be_saved && checkpointer->saved_step != step && checkpointer->saving_step != step)
        BT_TRY(err, begin_saving(r, err));
    return finish_saving(r, err);
}

/* A phase begins at a checkpoint, exactly as it does on resume, and so no replay spans two. */
static bt_status enter_phase(run *r, bt_error *err)
{
    BT_TRY(err, save_present_step(r, err));
    if (!r->can_be_saved)
        return BT_OK;
    r->can_be_saved = false;
    BT_TRY(err, bt_checkpointer_enter_phase(&r->checkpointer, err));
    r->can_be_saved = true;
    r->phase_end = bt_phase_after(&r->job.spec->train, r->result->step).end;
    bt_progress_announce_phase(&r->job);
    return BT_OK;
}

/* The reward program runs between updates, so its failure costs no step that has been recorded. */
static bt_status save_after_failed_reward(run *r, bt_error *err)
{
    const bt_trainer *trainer = r->job.trainer;
    if (!trainer || !trainer->rollouts.reward_failed)
        return err->status;
    bt_error unsaved;
    r->job.world->failure_is_shared = false;
    r->can_be_saved = trainer->position.step == r->result->step && r->result->step > 0;
    if (save_present_step(r, &unsaved) != BT_OK)
        return (*err = unsaved).status;
    r->job.world->failure_is_shared = true;
    return err->status;
}

static bt_status check_options(const run *r, bt_error *err)
{
    const bt_spec *spec = r->job.spec;
    if (r->options->saves_nothing &&
        (spec->train.phases.count || spec->recovery.on_divergence == BT_SPEC_DIVERGENCE_SKIP))
        return BT_FAIL(err, BT_BAD_INPUT,
                       "train.phases and skipping batches need checkpoints: leave out "
                       "--no-checkpoints");
    return BT_OK;
}

static bt_status train(run *r, bt_error *err)
{
    bt_job *job = &r->job;
    bt_run_result *result = r->result;
    BT_TRY(err, bt_world_agree(job->world, check_options(r, err), err));
    BT_TRY(err, ON_FIRST_RANK(
                    r, err,
                    bt_run_folder_open(job->spec->output, r->options->profile, &r->folder, err)));
    bt_world_broadcast(job->world, 0, &r->folder.place, sizeof r->folder.place);
    BT_TRY(err, bt_job_open_model(job, err));
    BT_TRY(err, ON_FIRST_RANK(r, err, check_for_vanished_checkpoints(r, err)));
    BT_TRY(err, bt_job_open_data(job, r->options->allow_change, err));

    int64_t stop_at = r->options->stop_at, steps = job->spec->train.steps;
    result->end = stop_at == BT_NEVER ? steps : BT_MIN(stop_at, steps);
    result->step = job->resuming ? job->start.position.step : 0;
    if (job->resuming && result->step >= r->result->end)
        return ON_FIRST_RANK(r, err, report_nothing_to_do(r, err));

    BT_TRY(err, begin(r, err));
    while (result->step < r->result->end && !result->interrupted &&
           !(result->interrupted = stop_is_requested(r)))
        if ((result->step == r->phase_end ? enter_phase : advance)(r, err) != BT_OK)
            return save_after_failed_reward(r, err);
    BT_TRY(err, save_present_step(r, err));
    return r->can_be_saved ? prune_at_end(r, err) : BT_OK;
}

/* A run whose folder has left its path stops for good, since its spec, and so any later attempt,
 * still names that path. If the folder can be found, the present step is saved there first. */
static bt_status check_for_lost_folder(run *r, bt_error *err)
{
    bt_world *world = r->job.world;
    const char *output = r->job.spec->output;
    (void)bt_recorder_flush(r->recorder, &(bt_error){0});
    bt_folder_fate fate = bt_run_folder_follow(&r->folder);
    bt_world_broadcast(world, 0, &fate, sizeof fate);
    if (fate == BT_FOLDER_IN_PLACE)
        return err->status;
    if (fate == BT_FOLDER_GONE)
        return BT_FAIL(err, BT_BAD_INPUT,
                       "%s has been removed or moved while the run was using it, so the run has "
                       "stopped: if it was moved, set output to its new path to go on",
                       output);
    bt_world_broadcast(world, 0, &r->folder.place, sizeof r->folder.place);
    world->failure_is_shared = false;
    if (r->can_be_saved) {
        bt_checkpointer_discard(&r->checkpointer);
        if (save_present_step(r, err) != BT_OK && !world->failure_is_shared)
            return err->status;
    }
    world->failure_is_shared = true;
    bool saved = r->can_be_saved && r->checkpointer.saved_step == r->result->step;
    return BT_FAIL(err, BT_BAD_INPUT,
                   "%s has been moved to %s while the run was using it, so the run has %s: set "
                   "output to that path to go on",
                   output, r->folder.place.path.text,
                   saved ? "saved its step there and stopped" : "stopped");
}

bt_status bt_run(bt_spec *spec, bt_world *world, const bt_run_options *options,
                 bt_run_result *result, bt_error *err)
{
    *result = (bt_run_result){.culprit = -1};
    run r = {
        .options = options,
        .result = result,
        .job = {.spec = spec, .world = world},
        .checkpointer = {&r.job, &r.folder, &r.replay, options->on_checkpoint,
                         .listener = options->listener},
    };
    bt_status status = train(&r, err);
    if (status != BT_OK && (world->failure_is_shared || world->size == 1))
        status = check_for_lost_folder(&r, err);
    /* A job that has made a step does fit, so another attempt may find the memory. */
    if (status == BT_NO_MEMORY && result->last.step > 0)
        status = err->status = BT_FAILED;
    bt_recorder_stop(r.recorder);
    bt_checkpointer_close(&r.checkpointer);
    bt_replay_release(&r.replay);
    bt_metric_list_clear(&r.named);
    bt_job_close(&r.job);
    bt_run_folder_close(&r.folder);
    return status;
}
