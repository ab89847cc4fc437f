#include "coordinator/job/progress.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "base/clock.h"
#include "coordinator/job/metrics_file.h"

static const double STEP_TIME_SMOOTHING = 0.1;

static void apply_step(Bt__Job *job, const Bt__Step *step)
{
    /* The first step of an attempt includes its warm-up, so a faster one replaces the average. */
    bool settled = isfinite(job->step_ms) && step->step_ms > job->step_ms / 2;
    job->step_ms = settled ? job->step_ms + STEP_TIME_SMOOTHING * (step->step_ms - job->step_ms)
                           : step->step_ms;
    job->step = step->step;
    job->loss = step->loss;
    job->grad_norm = step->grad_norm;
    job->lr = step->lr;
    job->tokens_per_s = step->tokens_per_s;
    job->memory_bytes = step->memory_bytes;
    if (step->validated)
        job->validation_loss = step->validation_loss;
}

void bt_progress_apply(Bt__Job *job, const Bt__Report *report)
{
    if (report->kind_case == BT__REPORT__KIND_STEP && report->step) {
        apply_step(job, report->step);
        /* Only the run knows how many steps a budget in tokens or epochs comes to. */
        if (report->step->steps > 0)
            job->steps = report->step->steps;
        job->utilisation = report->step->utilisation;
        job->straggling = report->step->straggling;
        job->advanced_at = bt_clock_date();
    } else if (report->kind_case == BT__REPORT__KIND_CHECKPOINT) {
        job->checkpoint_step = report->checkpoint;
        job->checkpointed_at = bt_clock_date();
    }
}

static void apply_last_metrics(Bt__Job *job)
{
    bt_metrics_file *file = bt_metrics_open(job->output);
    bt_metrics_seek_tail(file);
    for (bt_metric_line line; bt_metrics_next(file, &line);) {
        const double *values = line.values;
        apply_step(
            job, &(Bt__Step){
                     .step = line.step,
                     .loss = values[BT_METRIC_LOSS],
                     .grad_norm = values[BT_METRIC_GRAD_NORM],
                     .lr = values[BT_METRIC_LR],
                     .step_ms = values[BT_METRIC_STEP_MS],
                     .tokens_per_s = values[BT_METRIC_TOKENS_PER_S],
                     .memory_bytes = (int64_t)fmin(fmax(values[BT_METRIC_MEMORY_BYTES], 0), 0x1p53),
                     .validated = !isnan(values[BT_METRIC_VALIDATION_LOSS]),
                     .validation_loss = values[BT_METRIC_VALIDATION_LOSS],
                 });
        job->advanced_at = bt_metrics_changed_at(file);
    }
    bt_metrics_close(file);
}

bt_steps bt_checkpoint_steps(const char *output)
{
    static const char prefix[] = "step-";
    bt_steps steps = {0};
    bt_path path = bt_path_format("%s/checkpoints", output);
    bt_path_refresh(path.text);
    bt_names_list names = {0};
    bt_folder_list(path.text, &names, &(bt_error){0});
    BT_EACH(name, names) {
        if (strncmp(*name, prefix, strlen(prefix)) != 0)
            continue;
        char *end;
        int64_t step = strtoll(*name + strlen(prefix), &end, 10);
        if (!*end && !BT_PUSH(steps, step))
            break;
    }
    bt_names_list_release(&names);
    return steps;
}

int64_t bt_newest_checkpoint(const char *output)
{
    bt_steps steps = bt_checkpoint_steps(output);
    int64_t newest = 0;
    BT_EACH(step, steps)
        newest = BT_MAX(newest, *step);
    free(steps.items);
    return newest;
}

void bt_progress_read_run(Bt__Job *job)
{
    apply_last_metrics(job);
    job->checkpoint_step = bt_newest_checkpoint(job->output);
    bt_path newest =
        bt_path_format("%s/checkpoints/step-%08" PRId64, job->output, job->checkpoint_step);
    struct stat info;
    job->checkpointed_at = stat(newest.text, &info) == 0 ? (double)info.st_mtime : NAN;
}

double bt_seconds_left(const Bt__Job *job)
{
    return job->state == BT__STATE__RUNNING
               ? 1e-3 * job->step_ms * (double)BT_MAX(job->steps - job->step, 0)
               : NAN;
}
