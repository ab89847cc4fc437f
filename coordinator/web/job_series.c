#include "coordinator/web/job_series.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "coordinator/job/progress.h"
#include "proto/prometheus.h"

enum { SECONDS_AFTER_STOP = 15 * 60 }; /* long enough for an alert on how it stopped */

typedef struct {
    const char *name, *help;
    double value; /* NaN leaves the series out */
} series;

/* Returns false past the last. */
static bool series_of(const Bt__Job *job, size_t index, series *out)
{
    double while_running = job->state == BT__STATE__RUNNING ? 1 : NAN;
    const series all[] = {
        {"step", "Steps done.", (double)job->step},
        {"target_steps", "Steps wanted.", (double)job->steps},
        {"remaining_seconds", "Time left at the current speed.", bt_seconds_left(job)},
        {"loss", "Training loss of the last step.", while_running * job->loss},
        {"validation_loss", "The latest validation loss.", while_running * job->validation_loss},
        {"gradient_norm", "Of the last step, before clipping.", while_running * job->grad_norm},
        {"learning_rate", "Of the last step.", while_running * job->lr},
        {"tokens_per_second", "Of the last step.", while_running * job->tokens_per_s},
        {"step_duration_seconds", "A moving average.", while_running * 1e-3 * job->step_ms},
        {"mfu_ratio", "MFU: model FLOP/s over the GPUs' peak.", while_running * job->utilisation},
        {"utilisation_ratio", "The same as mfu_ratio.", while_running * job->utilisation},
        {"memory_bytes", "Device memory reserved by rank 0.",
         while_running * (double)job->memory_bytes},
        {"ranks", "Worker processes.", (double)job->ranks},
        {"straggling_ratio", "The share of a step for which all other ranks wait for the slowest.",
         while_running * job->straggling},
        {"last_step_timestamp_seconds", "When it last took a step, or else started to run.",
         while_running * fmax(job->advanced_at, job->started_at)},
        {"last_checkpoint_timestamp_seconds", "When it last saved, or else started to run.",
         while_running * fmax(job->checkpointed_at, job->started_at)},
        {"attempts_total", "Times that its ranks were started.", (double)job->attempts},
        {"diverged", "1 if it failed because a loss or gradient was not finite.",
         job->state == BT__STATE__FAILED && strstr(job->reason, "is not finite") &&
             !strstr(job->reason, "hardware fault")},
    };
    if (index < BT_COUNT(all))
        *out = all[index];
    return index < BT_COUNT(all);
}

/* Prometheus keeps the label `job` for itself. `extra` may be {0}. */
static void write_sample(bt_prometheus out, const Bt__Job *job, const char *name, bt_label extra,
                         double value)
{
    if (bt_clock_date() > job->ended_at + SECONDS_AFTER_STOP)
        return;
    bt_path id = bt_path_format("%" PRId64, job->id);
    const bt_label labels[] = {
        {"job_id", id.text}, {"name", job->name}, {"owner", job->owner}, extra, {0}};
    bt_prometheus_sample(out, name, labels, value);
}

static void write_named(bt_prometheus out, const bt_web_backend *backend, const bt_job_list *jobs)
{
    int64_t *omitted = jobs->count ? calloc(jobs->count, sizeof *omitted) : NULL;
    if (!omitted)
        return;
    bt_prometheus_family(out, "metric", NULL, "The latest value of a named metric.");
    for (size_t i = 0; i < jobs->count; i++) {
        if (jobs->items[i]->state != BT__STATE__RUNNING)
            continue;
        bt_latest_metrics latest = backend->copy_metrics(backend->context, jobs->items[i]->id);
        const char *name;
        const json_t *value;
        json_object_foreach(latest.values, name, value)
            write_sample(out, jobs->items[i], "metric", (bt_label){"metric", name},
                         json_real_value(value));
        omitted[i] = latest.omitted;
        json_decref(latest.values);
    }
    bt_prometheus_family(
        out, "metrics_omitted", NULL,
        "Named metrics that have no series, being too many or having too long a name.");
    for (size_t i = 0; i < jobs->count; i++)
        if (jobs->items[i]->state == BT__STATE__RUNNING)
            write_sample(out, jobs->items[i], "metrics_omitted", (bt_label){0}, (double)omitted[i]);
    free(omitted);
}

void bt_prometheus_write_jobs(const bt_web_backend *backend, const bt_job_list *jobs, FILE *out)
{
    const bt_prometheus of_all = {out, "blutrain_"}, of_job = {out, "blutrain_job_"};
    bt_prometheus_family(of_all, "jobs", NULL, "Active jobs.");
    for (Bt__State state = BT__STATE__QUEUED; bt_state_is_active(state); state++) {
        int count = 0;
        BT_EACH(job, *jobs)
            count += (*job)->state == state;
        bt_prometheus_sample(of_all, "jobs", (bt_label[]){{"state", bt_state_name(state)}, {0}},
                             count);
    }
    bt_prometheus_family(of_job, "state", NULL, "1, with the job's state as a label.");
    BT_EACH(job, *jobs)
        write_sample(of_job, *job, "state", (bt_label){"state", bt_state_name((*job)->state)}, 1);
    series f;
    for (size_t i = 0; jobs->count && series_of(*jobs->items, i, &f); i++) {
        bt_prometheus_family(of_job, f.name, NULL, f.help);
        BT_EACH(job, *jobs) {
            series_of(*job, i, &f);
            write_sample(of_job, *job, f.name, (bt_label){0}, f.value);
        }
    }
    write_named(of_job, backend, jobs);
}
