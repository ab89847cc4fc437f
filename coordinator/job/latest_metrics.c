#include "coordinator/job/latest_metrics.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "coordinator/job/metrics_file.h"

typedef enum { UNGROUPED, VALIDATION, GROUPED, PRIORITIES } priority;

static priority priority_of(const char *name)
{
    if (!strchr(name, '/'))
        return UNGROUPED;
    return strncmp(name, "validation", strlen("validation")) == 0 ? VALIDATION : GROUPED;
}

/* A value that is not finite has no series, as for the fixed fields. */
static void keep(bt_latest_metrics *latest, const char *name, double value)
{
    if (!isfinite(value) || (strlen(name) <= BT_LATEST_METRIC_NAME_BYTES_MAX &&
                             json_object_size(latest->values) < BT_LATEST_METRICS_MAX &&
                             json_object_set_new(latest->values, name, json_real(value)) == 0))
        return;
    latest->omitted++;
    latest->omitted_of_validation += priority_of(name) == VALIDATION;
}

static void carry_validation_over(bt_latest_metrics *next, const bt_latest_metrics *last,
                                  const Bt__Step *step)
{
    for (size_t i = 0; i < step->n_metrics; i++)
        if (priority_of(step->metrics[i]->name) == VALIDATION)
            return;
    next->omitted += last->omitted_of_validation;
    next->omitted_of_validation = last->omitted_of_validation;
    const char *name;
    const json_t *value;
    json_object_foreach(last->values, name, value)
        if (priority_of(name) == VALIDATION)
            keep(next, name, json_real_value(value));
}

void bt_latest_metrics_update(bt_latest_metrics *latest, const Bt__Step *step)
{
    if (!step->n_metrics && !latest->values)
        return;
    bt_latest_metrics next = {.values = json_object()};
    for (priority p = 0; p < PRIORITIES; p++) {
        if (p == VALIDATION && !step->validated)
            carry_validation_over(&next, latest, step);
        for (size_t i = 0; i < step->n_metrics; i++)
            if (priority_of(step->metrics[i]->name) == p)
                keep(&next, step->metrics[i]->name, step->metrics[i]->value);
    }
    json_decref(latest->values);
    *latest = next;
}

static void update_from_line(bt_latest_metrics *latest, bt_metrics_file *file, off_t offset)
{
    bt_metric_line line;
    bt_metrics_seek(file, offset);
    if (offset < 0 || !bt_metrics_next(file, &line))
        return;
    json_t *named = bt_metric_line_named(&line);
    size_t count = json_object_size(named);
    Bt__Step step = {.validated = !isnan(line.values[BT_METRIC_VALIDATION_LOSS]),
                     .metrics = count ? malloc(count * (sizeof(Bt__Metric *) + sizeof(Bt__Metric)))
                                      : NULL};
    const char *name;
    const json_t *value;
    json_object_foreach(named, name, value) {
        if (!step.metrics || !json_is_number(value))
            continue;
        Bt__Metric *metric = (Bt__Metric *)(step.metrics + count) + step.n_metrics;
        *metric = (Bt__Metric){.name = (char *)name, .value = json_number_value(value)};
        step.metrics[step.n_metrics++] = metric;
    }
    bt_latest_metrics_update(latest, &step);
    free(step.metrics);
    json_decref(named);
}

void bt_latest_metrics_read(bt_latest_metrics *latest, const char *run)
{
    off_t last = -1, last_validated = -1;
    bt_metrics_file *file = bt_metrics_open(run);
    bt_metrics_seek_tail(file);
    for (bt_metric_line line; bt_metrics_next(file, &line); last = line.offset)
        if (!isnan(line.values[BT_METRIC_VALIDATION_LOSS]))
            last_validated = line.offset;
    update_from_line(latest, file, last_validated);
    update_from_line(latest, file, last);
    bt_metrics_close(file);
}
