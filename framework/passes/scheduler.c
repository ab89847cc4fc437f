/* The list scheduler, which hides collectives behind compute.
 *
 * It keeps a nominal clock for each stream. A collective starts as soon as its operand is made, and
 * is awaited by the first node that needs it. Where that node would stall, other work goes first:
 * weight gradients, which were put off for this, or later nodes that are ready, within a budget of
 * bytes.
 *
 * Ranks have different shards, and so different clocks. Only compute moves: the collectives keep
 * their order, which is what rules out deadlock. */
#include <math.h>
#include <stdlib.h>

#include "graph/usage.h"
#include "ops/collective.h"
#include "passes/cost.h"
#include "passes/parallel.h"

enum { LOOK_AHEAD = 128, DEFERRED_GEMMS = 4, RECOMPUTED_OPERANDS = 3, NOMINAL_SMS = 132 };

typedef struct {
    bool is_placed, is_early; /* early: ahead of its turn */
    size_t place;             /* in the new order */
    double ends;              /* of a collective off the compute stream */
} entry;

typedef struct {
    BT_ARRAY(size_t) launched; /* nodes */
    size_t awaited;            /* how many of them */
    double idle_from;
    double usually_idle_from; /* in a micro-batch that is neither the first nor the last */
    int sms;
} stream;

typedef struct {
    bt_graph *g;
    const bt_mesh *mesh;
    double budget;
    bt_node_list nodes;
    bt_usage *usage;
    bool *deferrable; /* by node; NULL if nothing stalls that they could hide */
    entry *entries;
    size_t head, end;       /* the node whose turn it is, and the end of its segment */
    size_t next_collective; /* no node that communicates is unplaced before it */
    size_t oldest_deferred;
    int deferred_gemms;
    double now, early_bytes;
    stream streams[BT_STREAM_COUNT];
} scheduler;

static bt_stream_id stream_of(const scheduler *s, size_t index)
{
    return s->nodes.items[index].schedule.stream;
}

static int32_t producer_of(const scheduler *s, size_t index, int slot)
{
    const bt_value value = s->nodes.items[index].in[slot];
    return value ? s->usage[value].producer : BT_BEFORE_GRAPH;
}

/* A stream runs in order, so a collective need not wait for an earlier one there, unless it is to
 * take over that one's memory. */
static bool must_await(const scheduler *s, size_t index, size_t producer)
{
    const bt_stream_id source = stream_of(s, producer);
    return source != BT_STREAM_COMPUTE &&
           !s->g->nodes.items[s->entries[producer].place].schedule.awaited_at &&
           (source != stream_of(s, index) || s->nodes.items[index].op->reuses[0]);
}

/* How long compute would wait for the node's operands: infinity while one has no place. */
static double stall_of(const scheduler *s, size_t index)
{
    double stall = 0;
    for (int slot = 0; slot < BT_INPUT_SLOTS; slot++) {
        const int32_t producer = producer_of(s, index, slot);
        if (producer >= 0 && !s->entries[producer].is_placed)
            return INFINITY;
        if (producer >= 0 && must_await(s, index, (size_t)producer))
            stall = fmax(stall, s->entries[producer].ends - s->now);
    }
    return stall;
}

/* Awaits the stream's collectives up to the end of that one's bucket, before the next node. */
static void await_through(scheduler *s, stream *on, size_t collective)
{
    for (; on->awaited < on->launched.count; on->awaited++) {
        const size_t index = on->launched.items[on->awaited];
        bt_schedule *schedule = &s->g->nodes.items[s->entries[index].place].schedule;
        if (index > collective && !s->nodes.items[index - 1].schedule.with_next)
            return;
        schedule->awaited_at = (int32_t)s->g->nodes.count;
        s->now = fmax(s->now, s->entries[index].ends);
    }
}

static void place(scheduler *s, size_t index);

static void place_producers(scheduler *s, size_t index)
{
    for (int slot = 0; slot < BT_INPUT_SLOTS; slot++)
        if (producer_of(s, index, slot) >= 0)
            place(s, (size_t)producer_of(s, index, slot));
}

static void await_operands(scheduler *s, size_t index)
{
    for (int slot = 0; slot < BT_INPUT_SLOTS; slot++) {
        const int32_t producer = producer_of(s, index, slot);
        if (producer >= 0 && must_await(s, index, (size_t)producer))
            await_through(s, &s->streams[stream_of(s, (size_t)producer)], (size_t)producer);
    }
}

static double output_bytes(const scheduler *s, size_t index)
{
    const bt_node *node = &s->nodes.items[index];
    double bytes = 0;
    for (int i = 0; i < BT_MAX_OUTPUTS; i++)
        if (node->out[i] && !node->in[BT_RESIDUAL(i)])
            bytes += (double)bt_type_bytes(bt_type_of(s->g, node->out[i]));
    return bytes;
}

static void append(scheduler *s, size_t index)
{
    const bt_node *node = &s->nodes.items[index];
    s->entries[index] =
        (entry){true, index > s->head && !node->op->communicates, .place = s->g->nodes.count};
    s->early_bytes += s->entries[index].is_early ? output_bytes(s, index) : 0;
    s->deferred_gemms -= index < s->head && node->op->flops;
    bt_graph_keep(s->g, node);
}

static double seconds_of(const scheduler *s, size_t index)
{
    return bt_nominal_seconds(s->g, bt_node_cost(s->g, &s->nodes.items[index]));
}

/* A kernel that takes every SM is held up by a collective for as long as both last. That is less
 * than a long kernel loses by leaving SMs to a short collective. */
static void place_compute(scheduler *s, size_t index)
{
    await_operands(s, index);
    const double seconds = seconds_of(s, index);
    double lost = 0;
    for (bt_stream_id each = BT_STREAM_COMPUTE + 1; each < BT_STREAM_COUNT; each++) {
        const double remaining = s->streams[each].idle_from - s->now;
        const double narrowing = seconds * s->streams[each].sms / NOMINAL_SMS;
        s->nodes.items[index].schedule.overlaps |= remaining > narrowing ? BT_BIT(each) : 0;
        lost += fmax(fmin(remaining, narrowing), 0);
    }
    s->now += seconds + lost;
    append(s, index);
}

static size_t bucket_end(const scheduler *s, size_t index)
{
    while (s->nodes.items[index++].schedule.with_next)
        continue;
    return index;
}

/* Frees the workspaces of all but the stream's last bucket, where nothing else would await them. */
static void limit_workspaces(scheduler *s, stream *on)
{
    size_t older = on->launched.count;
    do
        older -= older > on->awaited;
    while (older > on->awaited && s->nodes.items[on->launched.items[older - 1]].schedule.with_next);
    if (older > on->awaited && s->mesh->bf16_reduce &&
        s->nodes.items[on->launched.items[older - 1]].schedule.only_in == BT_LAST_MICRO_BATCH)
        await_through(s, on, on->launched.items[older - 1]);
}

static void place_bucket(scheduler *s, size_t first)
{
    const size_t end = bucket_end(s, first);
    stream *on = &s->streams[stream_of(s, first)];
    double seconds = 0;
    bt_axis axis;
    bt_node_is_collective(&s->nodes.items[first], &axis);
    for (size_t index = first; index < end; index++) {
        await_operands(s, index);
        seconds += bt_nominal_collective_seconds(s->g, s->mesh, &s->nodes.items[index]);
    }
    if (on == s->streams) {
        s->now += seconds;
    } else {
        limit_workspaces(s, on);
        on->idle_from = fmax(on->idle_from, s->now) + seconds;
        on->usually_idle_from = fmax(on->usually_idle_from, s->now) +
                                (s->nodes.items[first].schedule.only_in ? 0 : seconds);
        on->sms = bt_mesh_sms(s->mesh, axis);
    }
    for (size_t index = first; index < end; index++) {
        append(s, index);
        s->entries[index].ends = on->usually_idle_from;
        if (on != s->streams && !BT_PUSH(on->launched, index))
            bt_graph_fail_allocation(s->g);
    }
}

static void find_next_collective(scheduler *s)
{
    while (s->next_collective < s->end && (!s->nodes.items[s->next_collective].op->communicates ||
                                           s->entries[s->next_collective].is_placed))
        s->next_collective++;
}

static void place_next_collective(scheduler *s)
{
    const size_t first = s->next_collective;
    bt_axis axis;
    for (size_t index = first; index < bucket_end(s, first); index++)
        place_producers(s, index);
    if (bt_graph_failed(s->g))
        return;
    if (bt_node_is_collective(&s->nodes.items[first], &axis))
        place_bucket(s, first);
    else
        place_compute(s, first);
    find_next_collective(s);
}

/* Places the node after all that it needs. */
static void place(scheduler *s, size_t index)
{
    const bool communicates = s->nodes.items[index].op->communicates;
    while (communicates && !s->entries[index].is_placed && !bt_graph_failed(s->g))
        place_next_collective(s);
    if (s->entries[index].is_placed)
        return;
    place_producers(s, index);
    if (!bt_graph_failed(s->g))
        place_compute(s, index);
}

static bool is_near(const scheduler *s, size_t index)
{
    return s->head < s->end && index < BT_MIN(s->end, s->head + LOOK_AHEAD) &&
           abs(s->nodes.items[index].origin.blocks_begun -
               s->nodes.items[s->head].origin.blocks_begun) <= 1;
}

/* Made early, what a pipeline's backward pass holds for the weight gradients would enlarge every
 * stash, as the activations whose place it takes are still there. */
static bool fills_stash(const scheduler *s, size_t index)
{
    const bt_node *node = &s->nodes.items[index];
    bool held = false;
    for (int i = 0; i < BT_MAX_OUTPUTS && node->schedule.segment == BT_SEGMENT_BACKWARD; i++) {
        const int32_t last = node->out[i] ? s->usage[node->out[i]].last_use : BT_AFTER_GRAPH;
        held |= last != BT_AFTER_GRAPH && last >= (int32_t)s->end;
    }
    return held && node->origin.phase == BT_PHASE_RECOMPUTE;
}

/* Whether the node's operands are ready, or are cheap to recompute at once. */
static bool can_start(const scheduler *s, size_t index, int depth)
{
    for (int slot = 0; slot < BT_INPUT_SLOTS; slot++) {
        const int32_t producer = producer_of(s, index, slot);
        const bt_node *maker = &s->nodes.items[BT_MAX(producer, 0)];
        if (producer < 0)
            continue;
        if (s->entries[producer].is_placed
                ? must_await(s, index, (size_t)producer) && s->entries[producer].ends > s->now
                : depth == 0 || maker->origin.phase != BT_PHASE_RECOMPUTE || maker->op->flops ||
                      maker->op->communicates || fills_stash(s, (size_t)producer) ||
                      !can_start(s, (size_t)producer, depth - 1))
            return false;
    }
    return true;
}

/* An all-gather of weights could start at any time, so it keeps its turn. */
static void start_ready_collectives(scheduler *s)
{
    for (size_t first; is_near(s, first = s->next_collective) && !bt_graph_failed(s->g);) {
        if (stream_of(s, first) == BT_STREAM_COMPUTE ||
            bt_node_gathers_weights(&s->nodes.items[first]))
            return;
        for (size_t index = first; index < bucket_end(s, first); index++)
            if (!can_start(s, index, RECOMPUTED_OPERANDS))
                return;
        place_next_collective(s);
    }
}

/* Whether running the node first gains more than leaving SMs to the collective costs it. */
static bool hides(const scheduler *s, size_t index, double stall)
{
    return !s->entries[index].is_placed && !s->nodes.items[index].op->communicates &&
           stall_of(s, index) +
                   seconds_of(s, index) * s->streams[BT_STREAM_ACTIVATIONS].sms / NOMINAL_SMS <
               stall;
}

/* Of the GEMMs that were put off, the shortest that outlasts the stall, or else the longest. */
static size_t find_deferred_filler(const scheduler *s, double stall)
{
    size_t best = s->end;
    double best_seconds = 0;
    for (size_t index = s->oldest_deferred; index < s->head; index++) {
        if (!s->nodes.items[index].op->flops || !hides(s, index, stall) || stall_of(s, index) > 0)
            continue;
        const double seconds = seconds_of(s, index);
        if (best_seconds < stall ? seconds > best_seconds
                                 : seconds >= stall && seconds < best_seconds)
            best = index, best_seconds = seconds;
    }
    return best;
}

/* A node to run during a stall, or the end of the segment. Of later nodes, it is the one that can
 * start first. */
static size_t find_filler(const scheduler *s, double stall)
{
    size_t best = find_deferred_filler(s, stall);
    for (size_t index = s->head + 1; is_near(s, index) && (best == s->end || stall_of(s, best) > 0);
         index++)
        if (hides(s, index, stall) && !fills_stash(s, index) &&
            s->early_bytes + output_bytes(s, index) <= s->budget &&
            (best == s->end || stall_of(s, index) < stall_of(s, best)))
            best = index;
    return best;
}

static void fill_stall(scheduler *s)
{
    while (!s->entries[s->head].is_placed && !bt_graph_failed(s->g)) {
        const double stall = stall_of(s, s->head);
        const size_t filler = stall > 0 ? find_filler(s, stall) : s->end;
        if (filler == s->end)
            return;
        place(s, filler);
        start_ready_collectives(s);
    }
}

/* Places the oldest nodes that were put off, until so few GEMMs are left among them. */
static void place_deferred(scheduler *s, int gemms)
{
    for (; s->oldest_deferred < s->head && !bt_graph_failed(s->g); s->oldest_deferred++) {
        const size_t index = s->oldest_deferred;
        if (!s->entries[index].is_placed && s->nodes.items[index].op->flops &&
            s->deferred_gemms <= gemms)
            return;
        place(s, index);
    }
}

static void take_turn(scheduler *s)
{
    const bt_node *node = &s->nodes.items[s->head];
    if (s->entries[s->head].is_placed) {
        s->early_bytes -= s->entries[s->head].is_early ? output_bytes(s, s->head) : 0;
    } else if (s->deferrable && s->deferrable[s->head] && !node->op->communicates &&
               (node->op->flops || isinf(stall_of(s, s->head)))) {
        s->deferred_gemms += node->op->flops != NULL;
    } else {
        place_producers(s, s->head);
        if (s->deferrable)
            fill_stall(s);
        place(s, s->head);
    }
    s->head++;
    start_ready_collectives(s);
    place_deferred(s, DEFERRED_GEMMS);
}

static void schedule_segment(scheduler *s, bt_node_range range)
{
    s->head = s->next_collective = s->oldest_deferred = range.first;
    s->end = range.end;
    find_next_collective(s);
    while (s->head < s->end && !bt_graph_failed(s->g))
        take_turn(s);
    place_deferred(s, -1);
    for (bt_stream_id each = 0; each < BT_STREAM_COUNT && !bt_graph_failed(s->g); each++)
        await_through(s, &s->streams[each], SIZE_MAX);
}

/* Whether any collective on activations is off the compute stream. */
static bool assign_streams(bt_graph *g, const bt_mesh *mesh)
{
    bool overlaps_activations = false;
    BT_EACH(node, g->nodes) {
        bt_axis axis;
        if (bt_node_is_collective(node, &axis))
            node->schedule.stream = (uint8_t)bt_mesh_stream(mesh, axis);
        overlaps_activations |= node->schedule.stream == BT_STREAM_ACTIVATIONS;
    }
    return overlaps_activations;
}

void bt_schedule_streams(bt_graph *g, const bt_mesh *mesh, double budget)
{
    scheduler s = {g, mesh, budget, .usage = bt_usage_find(g),
                   .entries = calloc(g->nodes.count + 1, sizeof(entry))};
    if (assign_streams(g, mesh))
        s.deferrable = bt_find_weight_gradients(g);
    bt_node_range segments[BT_SEGMENT_COUNT];
    for (bt_segment_id segment = 0; segment < BT_SEGMENT_COUNT; segment++)
        segments[segment] = bt_segment_nodes(g, segment);
    if (!s.entries)
        bt_graph_fail_allocation(g);
    if (s.entries && s.usage && !bt_graph_failed(g)) {
        s.nodes = bt_graph_take_nodes(g);
        for (bt_segment_id segment = 0; segment < BT_SEGMENT_COUNT; segment++)
            schedule_segment(&s, segments[segment]);
    }
    for (bt_stream_id each = 0; each < BT_STREAM_COUNT; each++)
        free(s.streams[each].launched.items);
    bt_graph_recycle_nodes(g, s.nodes);
    free(s.usage);
    free(s.deferrable);
    free(s.entries);
}
