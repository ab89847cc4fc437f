#include "coordinator/web/curves.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <xxhash.h>

#include "base/array.h"
#include "base/clock.h"
#include "base/metrics.h"

/* Ten compared runs take two summaries each. Runs of any length then need under 64 MiB. */
enum { SUMMARIES_KEPT = 24, BUCKETS_MAX = 4096 };
enum { FIRST_FIXED = BT_METRIC_LOSS, FIXED_CURVES = BT_METRIC_COUNT - FIRST_FIXED };

typedef struct {
    double low, high, sum;
    int64_t low_step, high_step, count;
} tally;

/* A place in a run, on each of the three axes that a chart may have. */
typedef struct {
    int64_t step;
    double tokens, seconds; /* the seconds are those spent in steps */
} position;

typedef struct {
    position before, last; /* after the step before its first, and after its last */
    int64_t lines;
    off_t offset;
    tally tallies[BT_SELECTED_METRICS_MAX];
} bucket;

/* When it is full, neighbouring buckets merge, and each later one takes twice as many lines. */
typedef struct {
    BT_ARRAY(bucket) buckets;
    int64_t lines_each;
    position end;
    bt_metric_line last;
    json_t *names; /* of the named metrics seen so far, as keys; or NULL */
} summary;

struct bt_curves {
    struct {
        uint64_t key; /* a hash of the run's path and the metrics */
        double used_at;
        summary summary;
    } kept[SUMMARIES_KEPT];
};

static void forget(summary *s)
{
    free(s->buckets.items);
    json_decref(s->names);
    *s = (summary){0};
}

bt_curves *bt_curves_create(void)
{
    return calloc(1, sizeof(bt_curves));
}

void bt_curves_destroy(bt_curves *curves)
{
    for (int i = 0; curves && i < SUMMARIES_KEPT; i++)
        forget(&curves->kept[i].summary);
    free(curves);
}

static size_t count_curves(const bt_curve_query *query)
{
    return query->metric_count ? query->metric_count : FIXED_CURVES;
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

static bucket merge(const bucket *parts, size_t count)
{
    bucket whole = *parts;
    for (const bucket *part = parts + 1; part < parts + count; part++) {
        whole.last = part->last;
        whole.lines += part->lines;
        for (int curve = 0; curve < BT_SELECTED_METRICS_MAX; curve++)
            add_tally(&whole.tallies[curve], part->tallies[curve]);
    }
    return whole;
}

static position advance(position before, const bt_metric_line *line)
{
    return (position){line->step, fmax(line->values[BT_METRIC_TOKENS], before.tokens),
                      before.seconds + 1e-3 * fmax(line->values[BT_METRIC_STEP_MS], 0)};
}

static bool add_line(summary *s, const bt_curve_query *query, const bt_metric_line *line)
{
    position after = advance(s->end, line);
    /* A branch begins part-way, and its file does not say how many tokens came before. */
    if (!s->end.step)
        s->end.tokens = after.tokens * (double)(line->step - 1) / (double)line->step;
    s->end.step = line->step - 1;
    bucket *last = s->buckets.count ? &s->buckets.items[s->buckets.count - 1] : NULL;
    if (!last || last->lines >= s->lines_each) {
        if (last && s->buckets.count == BUCKETS_MAX) {
            s->buckets.count /= 2;
            s->lines_each *= 2;
            for (size_t i = 0; i < s->buckets.count; i++)
                s->buckets.items[i] = merge(&s->buckets.items[2 * i], 2);
        }
        if (!BT_PUSH(s->buckets, (bucket){s->end, .offset = line->offset}))
            return false;
        s->lines_each = BT_MAX(s->lines_each, 1);
        last = &s->buckets.items[s->buckets.count - 1];
    }
    last->last = s->end = after;
    last->lines++;
    const double *values = query->metric_count ? line->selected : line->values + FIRST_FIXED;
    for (size_t curve = 0; curve < count_curves(query); curve++) {
        double value = values[curve];
        add_tally(&last->tallies[curve],
                  (tally){value, value, value, line->step, line->step, !isnan(value)});
    }
    s->last = *line;
    return true;
}

static void note_names(summary *s, const bt_metric_line *line)
{
    json_t *named = bt_metric_line_named(line);
    if (!s->names)
        s->names = json_object();
    const char *name;
    const json_t *value;
    json_object_foreach(named, name, value)
        if (json_object_size(s->names) < 2 * (size_t)BT_NAMED_METRICS_MAX &&
            strlen(name) <= BT_METRIC_NAME_BYTES_MAX)
            json_object_set_new(s->names, name, json_null());
    json_decref(named);
}

/* A restart rewrites the file from its checkpoint on. No two tries of a step take the same time, so
 * if the last line that was read is still there, all before it are too. */
static bool catch_up(summary *s, const bt_curve_query *query, bt_metrics_file *file)
{
    bt_metric_line line;
    bt_metrics_seek(file, s->last.offset);
    if (!bt_metrics_next(file, &line) || line.step != s->last.step ||
        line.values[BT_METRIC_STEP_MS] != s->last.values[BT_METRIC_STEP_MS]) {
        forget(s);
        bt_metrics_seek(file, 0);
    }
    /* Lines alternate between two sets of names, as steps are validated or not. */
    for (uint64_t seen[2] = {s->last.names_hash}; bt_metrics_next(file, &line);) {
        if (!query->metric_count && line.names_hash != seen[0] && line.names_hash != seen[1]) {
            note_names(s, &line);
            seen[1] = seen[0];
            seen[0] = line.names_hash;
        }
        if (!add_line(s, query, &line))
            return false;
    }
    return true;
}

/* Takes the place of the least recently used, if it is not in the cache. */
static summary *summary_of(bt_curves *curves, const char *run, const bt_curve_query *query)
{
    uint64_t key = XXH3_64bits(run, strlen(run));
    for (size_t i = 0; i < query->metric_count; i++)
        key = XXH3_64bits_withSeed(query->metrics[i], strlen(query->metrics[i]), key);
    int chosen = 0;
    for (int i = 0; i < SUMMARIES_KEPT && curves->kept[chosen].key != key; i++)
        if (curves->kept[i].key == key || curves->kept[i].used_at < curves->kept[chosen].used_at)
            chosen = i;
    if (curves->kept[chosen].key != key)
        forget(&curves->kept[chosen].summary);
    curves->kept[chosen].key = key;
    curves->kept[chosen].used_at = bt_clock_seconds();
    return &curves->kept[chosen].summary;
}

typedef struct {
    const bucket *first;
    size_t count;
} window;

static window window_of(const summary *s, int64_t from, int64_t to)
{
    window w = {0};
    BT_EACH(part, s->buckets)
        if (part->last.step >= from && part->before.step < to && w.count++ == 0)
            w.first = part;
    return w;
}

/* A point takes a power of two of buckets, so that points stand still while the run grows. */
static size_t buckets_per_point(window w, int64_t points)
{
    size_t each = 1;
    while (w.count > each * (size_t)points)
        each *= 2;
    return each;
}

static json_t *point_to_json(const tally *t, const bucket *whole)
{
    if (t->count == 1)
        return json_pack("[If]", (json_int_t)t->low_step, t->low);
    return json_pack("[IfIfIf]", (json_int_t)(whole->before.step + 1 + whole->last.step) / 2,
                     t->sum / (double)t->count, (json_int_t)t->low_step, t->low,
                     (json_int_t)t->high_step, t->high);
}

static json_t *window_to_json(window w, const bt_curve_query *query)
{
    size_t each = buckets_per_point(w, query->points), count = count_curves(query);
    json_t *curves = json_object(), *lists[BT_SELECTED_METRICS_MAX];
    for (size_t curve = 0; curve < count; curve++)
        json_object_set(curves,
                        query->metric_count ? query->metrics[curve]
                                            : bt_metric_name(FIRST_FIXED + curve),
                        lists[curve] = json_array());
    for (size_t i = 0; i < w.count; i += each) {
        bucket whole = merge(w.first + i, BT_MIN(each, w.count - i));
        for (size_t curve = 0; curve < count; curve++)
            if (whole.tallies[curve].count)
                json_array_append_new(lists[curve], point_to_json(&whole.tallies[curve], &whole));
    }
    for (size_t curve = 0; curve < count; curve++)
        json_decref(lists[curve]);
    return curves;
}

/* Only past the list's last, so that its steps rise. */
static void add_position(json_t *positions, position p)
{
    const json_t *last = json_array_get(positions, json_array_size(positions) - 1);
    if (!last || p.step > json_integer_value(json_array_get(last, 0)))
        json_array_append_new(positions,
                              json_pack("[Iff]", (json_int_t)p.step, p.tokens, p.seconds));
}

static void add_positions(json_t *positions, window w, int64_t points, int64_t last_step)
{
    if (!w.count)
        return;
    for (size_t i = 0; i < w.count && w.first[i].before.step <= last_step;
         i += buckets_per_point(w, points))
        add_position(positions, w.first[i].before);
    if (w.first[w.count - 1].last.step <= last_step)
        add_position(positions, w.first[w.count - 1].last);
}

/* They span the whole run, and are as dense as the points within the window. */
static json_t *positions_to_json(const summary *s, window w, int64_t points)
{
    const window all = {s->buckets.items, s->buckets.count};
    json_t *positions = json_array();
    add_positions(positions, all, points, w.count ? w.first->before.step : -1);
    add_positions(positions, w, points, INT64_MAX);
    add_positions(positions, all, points, INT64_MAX);
    return positions;
}

/* A range that covers few buckets is read again, line by line, into `closer`. */
static bool find_window(const summary *s, const bt_curve_query *query, bt_metrics_file *file,
                        summary *closer, window *w)
{
    *w = window_of(s, query->from, query->to);
    if (!w->count || s->lines_each == 1 || 2 * (int64_t)w->count > query->points)
        return true;
    closer->end = w->first->before;
    bt_metrics_seek(file, w->first->offset);
    for (bt_metric_line line; bt_metrics_next(file, &line) && line.step <= query->to;) {
        if (line.step < query->from)
            closer->end = advance(closer->end, &line);
        else if (!add_line(closer, query, &line))
            return false;
    }
    *w = window_of(closer, query->from, query->to);
    return true;
}

static json_t *names_to_json(const summary *s)
{
    json_t *names = json_array();
    const char *name;
    const json_t *unused;
    json_object_foreach(s->names, name, unused)
        json_array_append_new(names, json_string(name));
    return names;
}

json_t *bt_curves_to_json(bt_curves *curves, const char *run, const bt_curve_query *query)
{
    summary *s = summary_of(curves, run, query), closer = {0};
    bt_metrics_file *file = bt_metrics_open(run);
    bt_metrics_select(file, query->metrics, query->metric_count);
    window w;
    json_t *answer = NULL;
    if (catch_up(s, query, file) && find_window(s, query, file, &closer, &w))
        answer =
            json_pack("{sI sI so? so so* so*}", "first_step",
                      (json_int_t)(s->buckets.count ? s->buckets.items->before.step + 1 : 0),
                      "last_step", (json_int_t)s->end.step, "seconds_in_steps",
                      json_real(s->end.seconds), "curves", window_to_json(w, query), "positions",
                      query->metric_count ? NULL : positions_to_json(s, w, query->points),
                      "named_metrics", query->metric_count ? NULL : names_to_json(s));
    bt_metrics_close(file);
    forget(&closer);
    return answer;
}
