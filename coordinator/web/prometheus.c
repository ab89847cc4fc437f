#include "coordinator/web/prometheus.h"

#include <inttypes.h>
#include <math.h>
#include <string.h>

#include "base/clock.h"
#include "coordinator/job/progress.h"

enum { SECONDS_AFTER_STOP = 15 * 60 }; /* long enough for an alert on how it stopped */

typedef struct {
    const char *name, *help;
    double value; /* NaN leaves the series out */
} figure;

/* Returns false past the last. */
static bool figure_of(const Bt__Job *job, size_t index, figure *out)
{
    double while_running = job->state == BT__STATE__RUNNING ? 1 : NAN;
    const figure figures[] = {
        {"step", "Steps done.", (double)job->step},
        {"target_steps", "Steps wanted.", (double)job->steps},
        {"remaining_seconds", "Time left at the current speed.", bt_seconds_left(job)},
        {"loss", "Training loss of the last step.", while_running * job->loss},
        {"validation_loss", "The latest validation loss.", while_running * job->validation_loss},
        {"gradient_norm", "Of the last step, before clipping.", while_running * job->grad_norm},
        {"learning_rate", "Of the last step.", while_running * job->lr},
        {"tokens_per_second", "Of the last step.", while_running * job->tokens_per_s},
        {"step_duration_seconds", "A moving average.", while_running * 1e-3 * job->step_ms},
        {"utilisation_ratio", "Model FLOP/s over the GPUs' peak.",
         while_running * job->utilisation},
        {"memory_bytes", "Held by the first rank.", while_running * (double)job->memory_bytes},
        {"ranks", "Worker processes.", (double)job->ranks},
        {"straggling_ratio", "The share of a step by which every other rank outwaits one.",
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
    if (index < BT_COUNT(figures))
        *out = figures[index];
    return index < BT_COUNT(figures);
}

static void write_head(const char *prefix, const char *name, const char *help, FILE *out)
{
    fprintf(out, "# HELP %s%s %s\n# TYPE %s%s %s\n", prefix, name, help, prefix, name,
            strstr(name, "_total") ? "counter" : "gauge");
}

static void write_label(const char *name, const char *value, FILE *out)
{
    fprintf(out, ",%s=\"", name);
    bt_path line = bt_printable(value);
    for (const char *c = line.text; *c; fputc(*c++, out))
        if (*c == '"' || *c == '\\')
            fputc('\\', out);
    fputc('"', out);
}

/* Prometheus keeps the label `job` for itself. */
static void write_sample(const Bt__Job *job, figure f, bool with_state, FILE *out)
{
    if (!isfinite(f.value) || bt_clock_date() > job->ended_at + SECONDS_AFTER_STOP)
        return;
    fprintf(out, "blutrain_job_%s{job_id=\"%" PRId64 "\"", f.name, job->id);
    write_label("name", job->name, out);
    write_label("owner", job->owner, out);
    if (with_state)
        write_label("state", bt_state_name(job->state), out);
    fprintf(out, "} %.14g\n", f.value);
}

void bt_prometheus_write(const bt_job_list *jobs, FILE *out)
{
    write_head("blutrain_", "jobs", "Active jobs.", out);
    for (Bt__State state = BT__STATE__QUEUED; bt_state_is_active(state); state++) {
        int count = 0;
        BT_EACH(job, *jobs)
            count += (*job)->state == state;
        fprintf(out, "blutrain_jobs{state=\"%s\"} %d\n", bt_state_name(state), count);
    }
    figure f = {"state", "1, with the job's state as a label.", 1};
    write_head("blutrain_job_", f.name, f.help, out);
    BT_EACH(job, *jobs)
        write_sample(*job, f, true, out);
    for (size_t i = 0; jobs->count && figure_of(*jobs->items, i, &f); i++) {
        write_head("blutrain_job_", f.name, f.help, out);
        BT_EACH(job, *jobs) {
            figure_of(*job, i, &f);
            write_sample(*job, f, false, out);
        }
    }
}
