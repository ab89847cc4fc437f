/* The stages are the machines of a job shop. One that always takes a ready action holds up urgent
 * ones behind it, again and again. So the priorities come from a periodic pattern, in which each
 * micro-batch repeats the last one's actions a period later. No pattern suits all costs, so several
 * are tried. */
#include "passes/zero_bubble_order.h"

#include <math.h>
#include <stdlib.h>

#include "passes/cost.h"
#include "passes/job_shop.h"

/* Costs are estimates, so finer ones would only make the table longer. */
enum { SLOTS_PER_CHUNK = 72 };

/* In periods: from a chunk's forward pass to the next one's, and the same for backward passes. */
typedef struct {
    double forward, backward;
} pattern;

static const pattern patterns[] = {{0.15, 0.25}, {0.15, 0.4}, {0.15, 0.55},
                                   {0.3, 0.25},  {0.3, 0.4},  {0.3, 0.55},
                                   {0.45, 0.25}, {0.45, 0.4}, {0.45, 0.55}};

typedef struct {
    const bt_pipeline_table *table;
    int chunks;
    bt_job_shop shop;
} ordering;

bt_chunk_costs bt_chunk_costs_of(const bt_graph *g)
{
    bt_chunk_costs costs = {0};
    BT_EACH(node, g->nodes)
        costs.seconds[node->schedule.segment] += bt_nominal_seconds(g, bt_node_cost(g, node));
    return costs;
}

static int32_t task_of(const ordering *o, int chunk, int32_t micro_batch, bt_segment_id segment)
{
    return chunk < 0 || chunk >= o->chunks || micro_batch < 0
               ? BT_NO_TASK
               : (micro_batch * o->chunks + chunk) * BT_SEGMENT_COUNT + (int32_t)segment;
}

static int chunk_of(const ordering *o, int32_t task)
{
    return task / BT_SEGMENT_COUNT % o->chunks;
}

static bt_action action_of(const ordering *o, int32_t task)
{
    return (bt_action){true, (uint8_t)(task % BT_SEGMENT_COUNT), chunk_of(o, task) >= o->chunks / 2,
                       task / BT_SEGMENT_COUNT / o->chunks};
}

/* A pass runs only so far ahead of the one that takes its tensor, which waits in a P2P buffer. */
static void find_predecessors(const ordering *o, int chunk, bt_action a, int32_t *out)
{
    enum { LEAD = 2 };
    const int32_t n = a.micro_batch;
    const int onward = a.segment == BT_SEGMENT_FORWARD ? 1 : -1;
    const bool passes = a.segment != BT_SEGMENT_WEIGHT_GRADIENT;
    out[0] = task_of(o, chunk, n - 1, a.segment);
    out[1] = a.segment == BT_SEGMENT_FORWARD
                 ? task_of(o, chunk, n - bt_zero_bubble_room(o->table, chunk),
                           BT_SEGMENT_WEIGHT_GRADIENT)
                 : task_of(o, chunk, n, a.segment - 1);
    out[2] = passes ? task_of(o, chunk - onward, n, a.segment) : BT_NO_TASK;
    out[3] = passes ? task_of(o, chunk + onward, n - LEAD, a.segment) : BT_NO_TASK;
}

/* A transfer counts twice, as it often queues behind another. */
static void describe_tasks(ordering *o, const bt_chunk_costs *costs, double transfer_seconds)
{
    double total = 0;
    for (int chunk = 0; chunk < o->chunks; chunk++)
        for (bt_segment_id segment = 0; segment < BT_SEGMENT_COUNT; segment++)
            total += costs[chunk].seconds[segment];
    const double slot_seconds = total / o->chunks / SLOTS_PER_CHUNK;
    o->shop.latency = (int32_t)fmin(round(2 * transfer_seconds / slot_seconds), SLOTS_PER_CHUNK);
    for (int32_t index = 0; index < o->shop.count; index++) {
        bt_task *task = &o->shop.tasks[index];
        const int chunk = chunk_of(o, index);
        const bt_action action = action_of(o, index);
        task->machine = bt_mesh_stage_of_chunk(&o->table->mesh, chunk);
        task->duration =
            (int32_t)fmax(round(costs[chunk].seconds[action.segment] / slot_seconds), 1);
        find_predecessors(o, chunk, action, task->predecessors);
    }
}

/* From a micro-batch's first action. Where it stays on a stage, it goes on sooner. */
static double offset_of(const ordering *o, pattern p, int chunk, bt_segment_id segment)
{
    const int stages = o->chunks / 2, last = o->chunks - 1;
    const pattern turn = {fmin(p.forward, 0.2), fmin(p.backward, 0.45)};
    if (segment == BT_SEGMENT_FORWARD)
        return chunk * p.forward + (chunk >= stages ? turn.forward - p.forward : 0);
    return offset_of(o, p, last, BT_SEGMENT_FORWARD) + turn.forward + (last - chunk) * p.backward +
           (chunk < stages ? turn.backward - p.backward : 0) +
           (segment == BT_SEGMENT_WEIGHT_GRADIENT ? 0.3 : 0);
}

/* The period grows until every chunk frees a stash before the pattern needs it again. */
static bool follow(ordering *o, pattern p)
{
    enum { TICKS_PER_PERIOD = 1000 };
    double period = 1;
    for (int chunk = 0; chunk < o->chunks; chunk++)
        period = fmax(period, (offset_of(o, p, chunk, BT_SEGMENT_WEIGHT_GRADIENT) + 0.01 -
                               offset_of(o, p, chunk, BT_SEGMENT_FORWARD)) /
                                  bt_zero_bubble_room(o->table, chunk));
    for (int32_t task = 0; task < o->shop.count; task++) {
        const bt_action a = action_of(o, task);
        o->shop.tasks[task].end =
            llround(TICKS_PER_PERIOD *
                    (a.micro_batch * period + offset_of(o, p, chunk_of(o, task), a.segment)));
    }
    return bt_job_shop_schedule(&o->shop);
}

/* The patterns are compared on enough micro-batches to reach the steady state. */
static bool follow_best_pattern(ordering *o)
{
    ordering sample = *o;
    sample.shop.count = BT_MIN(o->shop.count, task_of(o, 0, 4 * o->chunks, BT_SEGMENT_FORWARD));
    const pattern *best = patterns;
    int64_t shortest = INT64_MAX;
    for (const pattern *p = patterns; p < patterns + BT_COUNT(patterns); p++) {
        if (!follow(&sample, *p))
            return false;
        if (sample.shop.makespan < shortest)
            best = p, shortest = sample.shop.makespan;
    }
    return follow(o, *best);
}

/* The table has a slot for each time at which some action ends. */
static bool list_actions(const ordering *o, int32_t *order, bt_pipeline_table *table)
{
    const size_t stages = (size_t)o->shop.machines;
    int64_t now = 0;
    bt_job_shop_sort(&o->shop, order);
    for (const int32_t *index = order; index < order + o->shop.count; index++) {
        const bt_task *task = &o->shop.tasks[*index];
        for (size_t stage = 0; stage < stages && task->end > now; stage++)
            if (!BT_PUSH(table->actions, (bt_action){0}))
                return false;
        now = task->end;
        table->actions.items[table->actions.count - stages + (size_t)task->machine] =
            action_of(o, *index);
    }
    return true;
}

bt_status bt_zero_bubble_order(bt_pipeline_table *table, const bt_chunk_costs *costs,
                               double transfer_seconds, bt_error *err)
{
    table->actions.count = 0;
    ordering o = {table, .chunks = bt_mesh_chunks(&table->mesh)};
    const int64_t count = table->micro_batches * o.chunks * BT_SEGMENT_COUNT;
    if (count > INT32_MAX)
        return BT_OUT_OF_MEMORY(err);
    o.shop = (bt_job_shop){calloc((size_t)count, sizeof(bt_task)), (int32_t)count,
                           .machines = table->mesh.sizes[BT_AXIS_PIPELINE]};
    int32_t *order = calloc((size_t)count, sizeof *order);
    if (o.shop.tasks)
        describe_tasks(&o, costs, transfer_seconds);
    const bool filled =
        o.shop.tasks && order && follow_best_pattern(&o) && list_actions(&o, order, table);
    free(o.shop.tasks);
    free(order);
    return filled ? BT_OK : BT_OUT_OF_MEMORY(err);
}
