#include "coordinator/cli/scaling_report.h"

#include <math.h>

#include "base/printable.h"
#include "coordinator/job/job.h"
#include "coordinator/job/metrics_file.h"

#define RATE "tokens_per_s_per_gpu"

/* NaN where there is none. */
static double number_in(const json_t *object, const char *key)
{
    const json_t *value = json_object_get(object, key);
    return json_is_number(value) ? json_number_value(value) : NAN;
}

/* The mean counts every slow step, as a long run's cost would. */
static json_t *measure(const bt_spec *spec, int64_t warm_up_steps)
{
    bt_metrics_file *file = bt_metrics_open(spec->output);
    double tokens = 0, seconds = 0, shortest = INFINITY, longest = 0;
    int steps = 0;
    for (bt_metric_line line; bt_metrics_next(file, &line);) {
        if (line.step <= warm_up_steps)
            continue;
        const double step_seconds = line.values[BT_METRIC_STEP_MS] / 1e3;
        tokens += line.values[BT_METRIC_TOKENS_PER_S] * step_seconds;
        seconds += step_seconds;
        shortest = fmin(shortest, step_seconds);
        longest = fmax(longest, step_seconds);
        steps++;
    }
    bt_metrics_close(file);
    if (!steps)
        return NULL;
    return json_pack("{si sf sf sf sf}", "steps", steps, "step_seconds", seconds / steps,
                     "min_step_seconds", shortest, "max_step_seconds", longest, RATE,
                     tokens / seconds / (double)spec->resources.ranks);
}

static json_t *estimate(const bt_submission *submission)
{
    const json_t *estimates = json_object_get(submission->plan, "estimates");
    if (!json_is_object(estimates))
        return NULL;
    return json_pack("{sf sf}", "step_seconds", number_in(estimates, "step_seconds"), RATE,
                     number_in(estimates, "tokens_per_s") /
                         (double)submission->spec->resources.ranks);
}

static json_t *row_of(const bt_submission *submission, int64_t warm_up_steps)
{
    const bt_spec *spec = submission->spec;
    const Bt__Job *job = submission->job;
    const bool succeeded = job && job->state == BT__STATE__SUCCEEDED;
    json_t *measured = succeeded ? measure(spec, warm_up_steps) : NULL;
    const bt_path problem = !job || measured ? (bt_path){""}
                            : succeeded
                                ? bt_path_format("cannot read the metrics in %s", spec->output)
                                : bt_path_format("%s: %s", bt_state_name(job->state), job->reason);
    return json_pack("{sI sI sI so? so? so? ss? sO?}", "gpus", (json_int_t)spec->resources.ranks,
                     "nodes", (json_int_t)spec->resources.nodes, "batch",
                     (json_int_t)spec->train.batch, "job", job ? json_integer(job->id) : NULL,
                     "measured", measured, "planned", estimate(submission), "problem",
                     *problem.text ? bt_printable(problem.text).text : NULL, "plan",
                     submission->plan);
}

/* Both columns are relative to one job, the smallest that was measured. */
static void add_efficiencies(const json_t *rows)
{
    size_t base = 0, index;
    while (base < json_array_size(rows) &&
           !json_is_object(json_object_get(json_array_get(rows, base), "measured")))
        base++;
    const json_t *first = json_array_get(rows, base < json_array_size(rows) ? base : 0), *row;
    static const char *const columns[] = {"measured", "planned"};
    json_array_foreach(rows, index, row)
        for (size_t i = 0; i < BT_COUNT(columns); i++) {
            json_t *own = json_object_get(row, columns[i]);
            json_t *ratio = json_real(number_in(own, RATE) /
                                      number_in(json_object_get(first, columns[i]), RATE));
            json_object_set_new(own, "efficiency", ratio ? ratio : json_null());
        }
}

json_t *bt_scaling_report(const bt_submission *submissions, size_t count, int64_t warm_up_steps)
{
    json_t *rows = json_array();
    for (size_t i = 0; i < count; i++)
        if (json_array_append_new(rows, row_of(&submissions[i], warm_up_steps)) != 0) {
            json_decref(rows);
            return NULL;
        }
    add_efficiencies(rows);
    return rows;
}

static void print_column(const json_t *figures)
{
    const double rate = number_in(figures, RATE), efficiency = number_in(figures, "efficiency");
    printf("  %12s  %10s", isnan(rate) ? "-" : bt_path_format("%.*f", rate < 100, rate).text,
           isnan(efficiency) ? "-" : bt_path_format("%.1f%%", 100 * efficiency).text);
}

static void print_row(const json_t *row)
{
    const json_t *measured = json_object_get(row, "measured");
    printf("%5.0f  %5.0f  %6.0f", number_in(row, "gpus"), number_in(row, "nodes"),
           number_in(row, "batch"));
    print_column(measured);
    print_column(json_object_get(row, "planned"));
    if (json_is_object(measured))
        printf("  %.4g (%.4g to %.4g)", number_in(measured, "step_seconds"),
               number_in(measured, "min_step_seconds"), number_in(measured, "max_step_seconds"));
    putchar('\n');
}

void bt_scaling_report_print(const json_t *rows)
{
    const json_t *row;
    size_t index;
    printf("%22s%-26s%s\n", "", "measured", "planned");
    puts(" GPUs  nodes   batch  tokens/s/GPU  efficiency  tokens/s/GPU  efficiency  measured "
         "s/step");
    json_array_foreach(rows, index, row)
        print_row(row);
    json_array_foreach(rows, index, row)
        if (json_is_string(json_object_get(row, "problem")))
            printf("Job %.0f, on %.0f: %s\n", number_in(row, "job"), number_in(row, "gpus"),
                   json_string_value(json_object_get(row, "problem")));
    if (!json_is_object(json_object_get(json_array_get(rows, 0), "planned")))
        puts("The planner has no rates for this device; `bt doctor --slurm` measures them.");
}
