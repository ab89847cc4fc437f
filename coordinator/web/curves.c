#include "coordinator/web/curves.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/array.h"
#include "base/clock.h"
#include "base/files.h"
#include "coordinator/job/metrics_file.h"

/* Together they keep the summaries of runs of any length under 20 MiB. */
enum { RUNS_KEPT = 12, STRETCHES_MAX = 4096 };
enum { FIRST_CURVE = BT_METRIC_LOSS, CURVES = BT_METRIC_COUNT - FIRST_CURVE };

typedef struct {
    double low, high, sum;
    int64_t low_step, high_step, count;
} tally;

typedef struct {
    int64_t first_step, last_step, lines;
    off_t offset;
    tally tallies[CURVES];
} stretch;

/* When it is full, neighbours merge, and each later stretch takes twice as many lines. */
typedef struct {
    BT_ARRAY(stretch) stretches;
    int64_t lines_each;
    bt_metric_line last;
} summary;

struct bt_curves {
    struct {
        bt_path run;
        double used_at;
        summary summary;
    } kept[RUNS_KEPT];
};

static void forget(summary *s)
{
    free(s->stretches.items);
    *s = (summary){0};
}

bt_curves *bt_curves_create(void)
{
    return calloc(1, sizeof(bt_curves));
}

void bt_curves_destroy(bt_curves *curves)
{
    for (int i = 0; curves && i < RUNS_KEPT; i++)
        forget(&curves->kept[i].summary);
    free(curves);
}

static void add_tally(tally *sum, tally part)
{
    if (!part.count)
        return;
    if (!sum->count || part.low < sum->low)
        sum->low = part.low, sum->low_step = part.low_step;
    if (!sum->count || part.high > sum->high)
        sum->high = part.high, sum->high_step = part.high_step;
    sum->sum += part.sum;
    sum->count += part.count;
}

static stretch merge(const stretch *parts, size_t count)
{
    stretch whole = *parts;
    for (const stretch *part = parts + 1; part < parts + count; part++) {
        whole.last_step = part->last_step;
        whole.lines += part->lines;
        for (int curve = 0; curve < CURVES; curve++)
            add_tally(&whole.tallies[curve], part->tallies[curve]);
    }
    return whole;
}

static bool add_line(summary *s, const bt_metric_line *line)
{
    stretch *last = s->stretches.count ? &s->stretches.items[s->stretches.count - 1] : NULL;
    if (!last || last->lines >= s->lines_each) {
        if (last && s->stretches.count == STRETCHES_MAX) {
            s->stretches.count /= 2;
            s->lines_each *= 2;
            for (size_t i = 0; i < s->stretches.count; i++)
                s->stretches.items[i] = merge(&s->stretches.items[2 * i], 2);
        }
        if (!BT_PUSH(s->stretches, (stretch){line->step, .offset = line->offset}))
            return false;
        s->lines_each = BT_MAX(s->lines_each, 1);
        last = &s->stretches.items[s->stretches.count - 1];
    }
    last->last_step = line->step;
    last->lines++;
    for (int curve = 0; curve < CURVES; curve++) {
        double value = line->values[FIRST_CURVE + curve];
        add_tally(&last->tallies[curve],
                  (tally){value, value, value, line->step, line->step, !isnan(value)});
    }
    s->last = *line;
    return true;
}

/* A restart rewrites the file from its checkpoint on. No two tries of a step take the same time, so
 * if the last line that was read is still there, all before it are too. */
static bool catch_up(summary *s, bt_metrics_file *file)
{
    bt_metric_line line;
    bt_metrics_seek(file, s->last.offset);
    if (!bt_metrics_next(file, &line) || line.step != s->last.step ||
        line.values[BT_METRIC_STEP_MS] != s->last.values[BT_METRIC_STEP_MS]) {
        forget(s);
        bt_metrics_seek(file, 0);
    }
    while (bt_metrics_next(file, &line))
        if (!add_line(s, &line))
            return false;
    return true;
}

static summary *summary_of(bt_curves *curves, const char *run)
{
    int chosen = 0;
    for (int i = 0; i < RUNS_KEPT && strcmp(curves->kept[chosen].run.text, run) != 0; i++)
        if (strcmp(curves->kept[i].run.text, run) == 0 ||
            curves->kept[i].used_at < curves->kept[chosen].used_at)
            chosen = i;
    if (strcmp(curves->kept[chosen].run.text, run) != 0)
        forget(&curves->kept[chosen].summary);
    curves->kept[chosen].run = bt_path_format("%s", run);
    curves->kept[chosen].used_at = bt_clock_seconds();
    return &curves->kept[chosen].summary;
}

typedef struct {
    const stretch *first;
    size_t count;
} window;

static window window_of(const summary *s, bt_curve_range range)
{
    window w = {0};
    BT_EACH(part, s->stretches)
        if (part->last_step >= range.from && part->first_step <= range.to && w.count++ == 0)
            w.first = part;
    return w;
}

static json_t *point_to_json(const tally *t, const stretch *whole)
{
    if (t->count == 1)
        return json_pack("[If]", (json_int_t)t->low_step, t->low);
    return json_pack("[IfIfIf]", (json_int_t)(whole->first_step + whole->last_step) / 2,
                     t->sum / (double)t->count, (json_int_t)t->low_step, t->low,
                     (json_int_t)t->high_step, t->high);
}

/* Points take a power of two of stretches, so that they stand still while the run grows. */
static json_t *window_to_json(window w, int64_t points)
{
    size_t each = 1;
    while (w.count > each * (size_t)points)
        each *= 2;
    json_t *curves = json_object(), *lists[CURVES];
    for (int curve = 0; curve < CURVES; curve++)
        json_object_set(curves, bt_metric_name(FIRST_CURVE + curve), lists[curve] = json_array());
    for (size_t i = 0; i < w.count; i += each) {
        stretch whole = merge(w.first + i, BT_MIN(each, w.count - i));
        for (int curve = 0; curve < CURVES; curve++)
            if (whole.tallies[curve].count)
                json_array_append_new(lists[curve], point_to_json(&whole.tallies[curve], &whole));
    }
    for (int curve = 0; curve < CURVES; curve++)
        json_decref(lists[curve]);
    return curves;
}

/* A range that covers few stretches is read again, line by line. */
static json_t *range_to_json(const summary *s, bt_metrics_file *file, bt_curve_range range)
{
    window w = window_of(s, range);
    if (!w.count || s->lines_each == 1 || 2 * (int64_t)w.count > range.points)
        return window_to_json(w, range.points);
    summary closer = {0};
    bool fits = true;
    bt_metrics_seek(file, w.first->offset);
    for (bt_metric_line line; fits && bt_metrics_next(file, &line) && line.step <= range.to;)
        fits = line.step < range.from || add_line(&closer, &line);
    json_t *curves = fits ? window_to_json(window_of(&closer, range), range.points) : NULL;
    forget(&closer);
    return curves;
}

json_t *bt_curves_to_json(bt_curves *curves, const char *run, bt_curve_range range)
{
    summary *s = summary_of(curves, run);
    bt_metrics_file *file = bt_metrics_open(run);
    json_t *thinned = catch_up(s, file) ? range_to_json(s, file, range) : NULL;
    bt_metrics_close(file);
    stretch all = s->stretches.count ? merge(s->stretches.items, s->stretches.count) : (stretch){0};
    return json_pack("{sI sI so? so}", "first_step", (json_int_t)all.first_step, "last_step",
                     (json_int_t)all.last_step, "seconds_in_steps",
                     json_real(1e-3 * all.tallies[BT_METRIC_STEP_MS - FIRST_CURVE].sum), "curves",
                     thinned);
}
