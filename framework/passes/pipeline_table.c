/* Fills the table of actions, by simulating all stages a slot at a time. */
#include <math.h>
#include <stdlib.h>

#include "passes/pipeline_schedule.h"

typedef struct {
    int64_t taken;                     /* under 1F1B: its place in its order */
    int32_t done[2][BT_SEGMENT_COUNT]; /* under ZB-V: by virtual stage, the micro-batches so far */
    bt_action running;
    int32_t ends;                       /* the slot in which that does */
    int32_t slots[2][BT_SEGMENT_COUNT]; /* under ZB-V: what each action takes, beyond one */
    int room[2];                        /* and the micro-batches that may be in flight */
} stage_state;

/* How a stage chooses among ZB-V's ready actions. */
typedef struct {
    struct {
        uint8_t segment, virtual_stage;
    } by_urgency[4];
    bool waits;        /* idles if an urgent action will be ready within half a weight gradient */
    bool second_first; /* takes the second chunk's weight gradients first, and not the oldest */
} heuristic;

/* The first is the best for equal actions. For others none always is, so each is tried. */
enum { F = BT_SEGMENT_FORWARD, B = BT_SEGMENT_BACKWARD };
static const heuristic heuristics[] = {
    {{{B, 0}, {F, 1}, {B, 1}, {F, 0}}, false, false},
    {{{F, 1}, {F, 0}, {B, 1}, {B, 0}}, true, true},
    {{{B, 0}, {F, 1}, {F, 0}, {B, 1}}, true, false},
};

typedef struct {
    bt_pipeline_table *table;
    const heuristic *heuristic;
    int stages, chunks;
    int64_t passes; /* of each stage in one direction, counting a short last group as full */
    int32_t now;
    stage_state *states;
    /* By chunk and micro-batch: the slot after an action's last, or 0 until it starts. */
    int32_t (*done_at)[BT_SEGMENT_COUNT];
} simulation;

static int neighbour(const bt_pipeline_table *table, int stage, bt_action action, int direction)
{
    const int chunk = bt_mesh_chunk(&table->mesh, stage, action.virtual_stage) +
                      (action.segment == BT_SEGMENT_FORWARD ? direction : -direction);
    return action.works && action.segment != BT_SEGMENT_WEIGHT_GRADIENT &&
                   chunk < bt_mesh_chunks(&table->mesh)
               ? chunk
               : BT_NO_CHUNK;
}

int bt_action_source(const bt_pipeline_table *table, int stage, bt_action action)
{
    return neighbour(table, stage, action, -1);
}

int bt_action_target(const bt_pipeline_table *table, int stage, bt_action action)
{
    return neighbour(table, stage, action, 1);
}

static int32_t *done_at(const simulation *s, int chunk, int64_t micro_batch)
{
    return s->done_at[chunk * s->table->micro_batches + micro_batch];
}

static bool is_done(const simulation *s, int chunk, int64_t micro_batch, int segment, int32_t when)
{
    const int32_t slot = done_at(s, chunk, micro_batch)[segment];
    return slot > 0 && slot <= when;
}

static bool is_ready_by(const simulation *s, int stage, bt_action a, int32_t when)
{
    const int source = bt_action_source(s->table, stage, a);
    return a.micro_batch < s->table->micro_batches &&
           (source == BT_NO_CHUNK || is_done(s, source, a.micro_batch, a.segment, when)) &&
           (a.segment == BT_SEGMENT_FORWARD ||
            is_done(s, bt_mesh_chunk(&s->table->mesh, stage, a.virtual_stage), a.micro_batch,
                    a.segment - 1, when));
}

static bool is_ready(const simulation *s, int stage, bt_action a)
{
    return is_ready_by(s, stage, a, s->now);
}

/* Micro-batches go in groups of the number of stages, each group through all of a stage's virtual
 * stages. */
static bt_action nth_pass(const simulation *s, int64_t n, bool backward)
{
    const int interleave = s->table->mesh.interleave, turn = (int)(n / s->stages % interleave);
    return (bt_action){true, backward, (uint8_t)(backward ? interleave - 1 - turn : turn),
                       (int32_t)(n / s->chunks * s->stages + n % s->stages)};
}

/* 1F1B's order: warm-up forward passes, then one forward and one backward in turn, then the
 * remaining backward passes. */
static bt_action nth_action(const simulation *s, int stage, int64_t n)
{
    const int later = s->stages - 1 - stage, interleave = s->table->mesh.interleave;
    int64_t warmup = interleave == 1 ? later : 2 * later + (interleave - 1) * s->stages;
    warmup = s->table->trains ? BT_MIN(warmup, s->passes) : s->passes;
    if (n < warmup)
        return nth_pass(s, n, false);
    if (n >= 2 * s->passes - warmup)
        return nth_pass(s, n - s->passes, true);
    const bool backward = (n - warmup) % 2;
    return nth_pass(s, (n - warmup) / 2 + (backward ? 0 : warmup), backward);
}

static bt_action choose_1f1b(const simulation *s, int stage)
{
    for (int64_t *taken = &s->states[stage].taken; *taken < (1 + s->table->trains) * s->passes;
         ++*taken) {
        const bt_action action = nth_action(s, stage, *taken);
        if (action.micro_batch >= s->table->micro_batches)
            continue;
        *taken += is_ready(s, stage, action);
        return is_ready(s, stage, action) ? action : (bt_action){0};
    }
    return (bt_action){0};
}

static bt_action next_weight_gradient(const simulation *s, int stage)
{
    bt_action next = {0};
    int32_t since = INT32_MAX;
    for (uint8_t v = 0; v < 2; v++) {
        const bt_action a = {true, BT_SEGMENT_WEIGHT_GRADIENT, v,
                             s->states[stage].done[v][BT_SEGMENT_WEIGHT_GRADIENT]};
        const int32_t ready = is_ready(s, stage, a)
                                  ? done_at(s, bt_mesh_chunk(&s->table->mesh, stage, v),
                                            a.micro_batch)[BT_SEGMENT_BACKWARD]
                                  : INT32_MAX;
        next = ready < (s->heuristic->second_first ? INT32_MAX : since) ? a : next;
        since = BT_MIN(ready, since);
    }
    return next;
}

static bool is_paced(const bt_pipeline_table *table)
{
    return table->mesh.zero_bubble && table->trains && table->cut &&
           table->cut->pace != BT_PACE_EQUAL;
}

/* A chunk may have as many micro-batches in flight as there are chunks from it on, less one on the
 * way out. That is twice the stages on every rank, and so the memory of 1F1B's first stage. */
static void prepare_zero_bubble(const simulation *s, int stage)
{
    enum { SLOTS_PER_CHUNK = 36 };
    const bt_stage_cut *cut = s->table->cut;
    stage_state *own = &s->states[stage];
    own->room[0] = s->chunks - 1 - stage;
    own->room[1] = stage + 1;
    if (!is_paced(s->table))
        return;
    double total = 0;
    for (int chunk = 0; chunk < s->chunks; chunk++)
        total += bt_chunk_seconds(cut, chunk);
    for (int v = 0; v < 2; v++) {
        const int chunk = bt_mesh_chunk(&s->table->mesh, stage, v);
        for (bt_segment_id segment = 0; segment < BT_SEGMENT_COUNT; segment++)
            own->slots[v][segment] =
                (int32_t)fmax(round(SLOTS_PER_CHUNK * s->chunks *
                                    bt_chunk_segment_seconds(cut, chunk, segment) / total) -
                                  1,
                              0);
    }
}

/* Without training, a micro-batch leaves the first chunk's room when it has passed the second. */
static bool has_room(const simulation *s, int stage, bt_action forward)
{
    const stage_state *own = &s->states[stage];
    const int v = forward.virtual_stage;
    const int32_t left = s->table->trains ? own->done[v][BT_SEGMENT_WEIGHT_GRADIENT]
                                          : own->done[1][BT_SEGMENT_FORWARD];
    return forward.micro_batch - left < own->room[v];
}

/* The most urgent forward or backward pass that is ready by then. */
static bt_action next_pass(const simulation *s, int stage, int32_t when)
{
    for (size_t i = 0; i < BT_COUNT(s->heuristic->by_urgency); i++) {
        const uint8_t segment = s->heuristic->by_urgency[i].segment,
                      v = s->heuristic->by_urgency[i].virtual_stage;
        const bt_action action = {true, segment, v, s->states[stage].done[v][segment]};
        if (is_ready_by(s, stage, action, when) &&
            (segment == BT_SEGMENT_FORWARD ? has_room(s, stage, action) : s->table->trains))
            return action;
    }
    return (bt_action){0};
}

/* Weight gradients fill the time in which a stage would idle. */
static bt_action choose_zero_bubble(const simulation *s, int stage)
{
    stage_state *own = &s->states[stage];
    bt_action action = next_pass(s, stage, s->now);
    if (!action.works) {
        action = next_weight_gradient(s, stage);
        const int32_t half = own->slots[action.virtual_stage][BT_SEGMENT_WEIGHT_GRADIENT] / 2;
        action.works &= !(s->heuristic->waits && next_pass(s, stage, s->now + half).works);
    }
    own->done[action.virtual_stage][action.segment] += action.works;
    return action;
}

/* Starts the stage's next action if it is free, and gives the one that ends in this slot. */
static bt_action advance(const simulation *s, int stage)
{
    const bt_mesh *mesh = &s->table->mesh;
    stage_state *own = &s->states[stage];
    if (!own->running.works) {
        own->running = (mesh->zero_bubble ? choose_zero_bubble : choose_1f1b)(s, stage);
        own->ends =
            s->now +
            (mesh->zero_bubble ? own->slots[own->running.virtual_stage][own->running.segment] : 0);
    }
    const bt_action action = own->running;
    if (action.works)
        done_at(s, bt_mesh_chunk(mesh, stage, action.virtual_stage),
                action.micro_batch)[action.segment] = own->ends + 1;
    if (!action.works || own->ends > s->now)
        return (bt_action){0};
    own->running.works = false;
    return action;
}

/* Returns the number of actions, or -1 if memory runs out. Slots in which none ends are left out.
 */
static int64_t simulate(simulation *s)
{
    bt_pipeline_table *table = s->table;
    for (int stage = 0; stage < s->stages && table->mesh.zero_bubble; stage++)
        prepare_zero_bubble(s, stage);
    for (int64_t total = 0;; s->now++) {
        const int64_t before = total;
        bool is_running = false;
        for (int stage = 0; stage < s->stages; stage++) {
            const bt_action action = advance(s, stage);
            if (!BT_PUSH(table->actions, action))
                return -1;
            total += action.works;
            is_running |= s->states[stage].running.works;
        }
        table->actions.count -= total == before ? (size_t)s->stages : 0;
        if (total == before && !is_running)
            return total;
    }
}

/* `slots` is the step's length, with those in which no action ends. */
static bt_status fill_by(bt_pipeline_table *table, const heuristic *chosen, int32_t *slots,
                         bt_error *err)
{
    const bt_mesh *mesh = &table->mesh;
    table->actions.count = 0;
    simulation s = {table, chosen, mesh->sizes[BT_AXIS_PIPELINE], .chunks = bt_mesh_chunks(mesh)};
    s.passes = bt_round_up(table->micro_batches, s.stages) * mesh->interleave;
    s.states = calloc((size_t)s.stages, sizeof *s.states);
    s.done_at = calloc((size_t)(s.chunks * table->micro_batches), sizeof *s.done_at);
    const int64_t total = s.states && s.done_at ? simulate(&s) : -1;
    free(s.states);
    free(s.done_at);
    *slots = s.now;
    const int segments = table->trains ? 2 + mesh->zero_bubble : 1;
    if (total < 0)
        return BT_OUT_OF_MEMORY(err);
    return total == table->micro_batches * s.chunks * segments
               ? BT_OK
               : BT_FAIL(err, BT_FAILED, "the pipeline would deadlock");
}

bt_status bt_pipeline_table_fill(bt_pipeline_table *table, bt_error *err)
{
    const heuristic *best = heuristics;
    int32_t slots, fewest = INT32_MAX;
    for (size_t i = 0; i < BT_COUNT(heuristics) && is_paced(table); i++) {
        BT_TRY(err, fill_by(table, &heuristics[i], &slots, err));
        if (slots < fewest)
            best = &heuristics[i], fewest = slots;
    }
    return fill_by(table, best, &slots, err);
}
