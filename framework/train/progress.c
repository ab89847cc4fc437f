#include "train/progress.h"

#include <inttypes.h>
#include <math.h>
#include <string.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/log.h"
#include "base/units.h"
#include "spec/budget.h"
#include "state/hardware.h"
#include "train/schedule.h"
#include "train/tables.h"

static void announce_resume(const bt_job *job)
{
    int64_t step = job->start.position.step;
    const bt_spec *before = job->start.spec;
    bt_log(BT_LOG_INFO, "resuming from step %" PRId64, step);
    if (step == 0 || before->train.steps == job->spec->train.steps)
        return;
    double was = bt_learning_rate(before, step), now = bt_learning_rate(job->spec, step);
    if (fabs(now - was) > 0.01 * was)
        bt_log(BT_LOG_WARNING,
               "changing train.steps from %" PRId64 " to %" PRId64
               " makes the learning rate jump from %.3g to %.3g",
               before->train.steps, job->spec->train.steps, was,
               bt_learning_rate(job->spec, step + 1));
}

void bt_progress_announce_phase(const bt_job *job)
{
    const bt_spec *spec = job->spec;
    int64_t done = job->trainer->position.step;
    const double *weights = bt_phase_after(&spec->train, done).weights;
    bt_path mix = {""};
    for (size_t i = 0; i < spec->data.mix_count; i++)
        mix = bt_path_format("%.400s%s%g", mix.text, i ? " : " : ", weights ",
                             weights ? weights[i] : spec->data.mix[i].weight);
    bt_log(BT_LOG_INFO, "from step %" PRId64 ": batch %" PRId64 ", micro-batch %" PRId64 "%s",
           done + 1, spec->train.batch, spec->train.micro_batch, mix.text);
}

static void announce_phases(const bt_job *job)
{
    const bt_spec_train *train = &job->spec->train;
    size_t reached = 0;
    while (reached < train->phases.count && train->phases.items[reached].start < train->steps)
        reached++;
    if (reached < train->phases.count)
        bt_log(BT_LOG_WARNING, "train.phases: the run ends at step %" PRId64 ", before phase %zu",
               train->steps, reached + 1);
    if (train->phases.count)
        bt_progress_announce_phase(job);
}

bt_progress bt_progress_begin(const bt_job *job)
{
    const bt_spec *spec = job->spec;
    const bt_trainer *trainer = job->trainer;
    double tokens =
        (double)trainer->position.tokens +
        bt_samples_after(&spec->train, trainer->position.step) * (double)bt_tokens_per_sample(spec);
    double corpus = (double)(bt_dataset_train_samples(job->dataset) * bt_tokens_per_sample(spec));
    const char *unit = job->encoding ? "rows" : "tokens";
    if (job->encoding)
        bt_tables_announce(job->encoding);
    bt_log(BT_LOG_INFO, "%s: %s with %s parameters, %" PRId64 " steps of %s %s%s (%.3g epochs)",
           spec->name, spec->model.arch,
           bt_count_text((double)bt_parameter_count(&spec->model)).text, spec->train.steps,
           bt_count_text(tokens / (double)spec->train.steps).text, unit,
           spec->train.phases.count ? " on average" : "", tokens / corpus);
    bt_log(BT_LOG_INFO, "%d x %s in %s, micro-batch %" PRId64 ", recompute %s, %s of memory a rank",
           job->world->size, job->device->info.name, bt_precision_name(bt_precision_of(spec)),
           spec->train.micro_batch, bt_recompute_name(spec),
           bt_bytes_text((double)job->device->allocator.statistics.reserved).text);
    if (job->world->size > 1)
        bt_log(BT_LOG_INFO, "layout: %s", bt_mesh_text(&trainer->groups.mesh).text);
    if (job->resuming)
        announce_resume(job);
    else if (job->start.manifest)
        bt_log(BT_LOG_INFO, "starting from the weights in %s", job->start.folder.text);
    announce_phases(job);
    return (bt_progress){bt_clock_seconds(), 0, trainer->position.step, spec->train.steps, unit};
}

void bt_progress_step(bt_progress *progress, const bt_metrics *metrics)
{
    double now = bt_clock_seconds(), elapsed = now - progress->started;
    /* Plain lines thin out as the run goes on, so that a long run's log stays readable. */
    double interval = isatty(STDERR_FILENO) ? 0.5 : fmin(60, 1 + elapsed / 10);
    if (now - progress->shown >= interval || metrics->step == progress->steps) {
        double seconds_left = elapsed / (double)(metrics->step - progress->first_step) *
                              (double)(progress->steps - metrics->step);
        bt_log_progress((double)metrics->step / (double)progress->steps,
                        "step %" PRId64 "/%" PRId64 "  loss %.4f  %s %s/s  %s left", metrics->step,
                        progress->steps, metrics->loss, bt_count_text(metrics->tokens_per_s).text,
                        progress->unit, bt_seconds_text(seconds_left).text);
        progress->shown = now;
    }
    if (!metrics->validated)
        return;
    bt_path sets = {""};
    const size_t length = strlen(BT_SET_LOSS_PREFIX);
    BT_EACH(metric, metrics->named)
        if (strncmp(metric->name, BT_SET_LOSS_PREFIX, length) == 0 && strlen(sets.text) < 400)
            sets = bt_path_format("%s  %s %.4f", sets.text, metric->name + length, metric->value);
    bt_log(BT_LOG_INFO, "step %" PRId64 "  validation loss %.4f%s", metrics->step,
           metrics->validation_loss, sets.text);
}
