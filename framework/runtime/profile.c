#include "runtime/profile.h"

#include <inttypes.h>
#include <jansson.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/log.h"
#include "runtime/roofline.h"

/* All the runs of one op at one size. */
typedef struct {
    const bt_op *op;
    char sizes[BT_MAX_LETTERS * 24];
    int64_t calls;
    double seconds, floor;
} row;

typedef BT_ARRAY(row) table;

bt_status bt_profile_run(bt_profile *profile, bt_executable *executable, bt_segment_id segment,
                         bt_error *err)
{
    const bt_graph *g = bt_executable_program(executable)->graph;
    double *seconds = calloc(g->nodes.count + 1, sizeof *seconds);
    bt_status status = seconds && BT_RESERVE(*profile, profile->count + g->nodes.count)
                           ? bt_executable_time(executable, segment, seconds, err)
                           : BT_OUT_OF_MEMORY(err);
    bt_node_range nodes = bt_segment_nodes(g, segment);
    for (size_t i = nodes.first; status == BT_OK && i < nodes.end; i++)
        if (!bt_executable_skips(executable, &g->nodes.items[i]))
            profile->items[profile->count++] =
                (bt_profile_event){g, &g->nodes.items[i], seconds[i]};
    free(seconds);
    return status;
}

void bt_profile_release(bt_profile *profile)
{
    free(profile->items);
    *profile = (bt_profile){0};
}

/* The roofline bound of a node: the time of its FLOPs or of its memory traffic, whichever is
 * longer. */
static double floor_seconds(const bt_profile_event *event, bt_roofline roofline)
{
    const bt_node *node = event->node;
    double bytes = bt_node_bytes(event->graph, node);
    double flops = node->op->flops ? node->op->flops(node) : 0;
    return fmax(flops / roofline.flops_per_second, bytes / roofline.bytes_per_second);
}

static row row_of(const bt_node *node)
{
    row r = {.op = node->op};
    char *end = r.sizes;
    for (int i = 0; i < BT_MAX_LETTERS; i++)
        if (node->extents[i].letter >= 'A')
            end += sprintf(end, " %c=%" PRId64, node->extents[i].letter,
                           (int64_t)node->extents[i].elements);
    return r;
}

static bool add_event(table *rows, const bt_profile_event *event, bt_roofline roofline)
{
    row key = row_of(event->node);
    size_t i = 0;
    while (i < rows->count &&
           (rows->items[i].op != key.op || strcmp(rows->items[i].sizes, key.sizes) != 0))
        i++;
    if (i == rows->count && !BT_PUSH(*rows, key))
        return false;
    rows->items[i].calls++;
    rows->items[i].seconds += event->seconds;
    rows->items[i].floor += floor_seconds(event, roofline);
    return true;
}

static int slower_first(const void *left, const void *right)
{
    const row *a = left, *b = right;
    return (a->seconds < b->seconds) - (a->seconds > b->seconds);
}

static void log_table(table rows, bt_roofline roofline)
{
    double seconds = 0, floor = 0;
    BT_EACH(r, rows) {
        seconds += r->seconds;
        floor += r->floor;
    }
    qsort(rows.items, rows.count, sizeof *rows.items, slower_first);
    bt_log(BT_LOG_INFO, "one step by op, with roofline floors at %.4g TFLOP/s and %.4g GB/s:",
           roofline.flops_per_second / 1e12, roofline.bytes_per_second / 1e9);
    bt_log(BT_LOG_INFO, "%9s %9s %6s %6s  %s", "ms", "floor ms", "share", "calls", "op");
    BT_EACH(r, rows)
        bt_log(BT_LOG_INFO, "%9.3f %9.3f %5.1f%% %6" PRId64 "  %s%s", 1e3 * r->seconds,
               1e3 * r->floor, 100 * r->seconds / seconds, r->calls, r->op->name, r->sizes);
    bt_log(BT_LOG_INFO, "%9.3f %9.3f %5.1f%% %6s  all", 1e3 * seconds, 1e3 * floor, 100.0, "");
}

/* The Trace Event format: complete events, in microseconds. */
static bt_status write_trace(const bt_profile *profile, bt_roofline roofline, const char *path,
                             bt_error *err)
{
    json_t *events = json_array();
    double start = 0;
    int failures = 0;
    BT_EACH(event, *profile) {
        const bt_node *node = event->node;
        json_t *entry =
            json_pack("{s:s, s:s, s:f, s:f, s:i, s:i, s:{s:s, s:f}}", "name", node->op->name, "ph",
                      "X", "ts", 1e6 * start, "dur", 1e6 * event->seconds, "pid", 1, "tid", 1,
                      "args", "scope", event->graph->scopes.items[node->origin.scope].text,
                      "floor_us", 1e6 * floor_seconds(event, roofline));
        failures += json_array_append_new(events, entry) != 0;
        start += event->seconds;
    }
    failures += json_dump_file(events, path, JSON_COMPACT) != 0;
    json_decref(events);
    return failures ? BT_FAIL(err, BT_FAILED, "cannot write %s: %m", path) : BT_OK;
}

bt_status bt_profile_report(const bt_profile *profile, bt_device *device, bt_precision precision,
                            const char *trace_path, bt_error *err)
{
    bt_roofline roofline;
    BT_TRY(err, bt_roofline_measure(device, precision, &roofline, err));
    BT_TRY(err, write_trace(profile, roofline, trace_path, err));
    table rows = {0};
    bool complete = true;
    BT_EACH(event, *profile)
        complete = complete && add_event(&rows, event, roofline);
    if (complete && rows.count > 0)
        log_table(rows, roofline);
    free(rows.items);
    bt_log(BT_LOG_INFO, "wrote %s, which ui.perfetto.dev opens", trace_path);
    return complete ? BT_OK : BT_OUT_OF_MEMORY(err);
}
