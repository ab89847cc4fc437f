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

typedef struct {
    bt_pipeline_table *table;
    int stages, chunks;
    int64_t passes; /* of each stage in one direction, counting a short last group as full */
    int32_t now;
    stage_state *states;
    int32_t (*done_at)[BT_SEGMENT_COUNT]; /* by chunk and micro-batch: the slot after, or 0 */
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

static bool is_done(const simulation *s, int chunk, int64_t micro_batch, int segment)
{
    const int32_t slot = done_at(s, chunk, micro_batch)[segment];
    return slot > 0 && slot <= s->now;
}

static bool is_ready(const simulation *s, int stage, bt_action a)
{
    const int source = bt_action_source(s->table, stage, a);
    return a.micro_batch < s->table->micro_batches &&
           (source == BT_NO_CHUNK || is_done(s, source, a.micro_batch, a.segment)) &&
           (a.segment == BT_SEGMENT_FORWARD ||
            is_done(s, bt_mesh_chunk(&s->table->mesh, stage, a.virtual_stage), a.micro_batch,
                    a.segment - 1));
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

/* Weight gradients go in the order of their backward passes. */
static bt_action oldest_weight_gradient(const simulation *s, int stage)
{
    bt_action oldest = {0};
    int32_t since = INT32_MAX;
    for (uint8_t v = 0; v < 2; v++) {
        const bt_action a = {true, BT_SEGMENT_WEIGHT_GRADIENT, v,
                             s->states[stage].done[v][BT_SEGMENT_WEIGHT_GRADIENT]};
        const int32_t ready = is_ready(s, stage, a)
                                  ? done_at(s, bt_mesh_chunk(&s->table->mesh, stage, v),
                                            a.micro_batch)[BT_SEGMENT_BACKWARD]
                                  : INT32_MAX;
        oldest = ready < since ? a : oldest;
        since = BT_MIN(ready, since);
    }
    return oldest;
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
    if (!cut || cut->pace == BT_PACE_EQUAL || !s->table->trains)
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

/* Weight gradients fill the time in which a stage would idle. */
static bt_action choose_zero_bubble(const simulation *s, int stage)
{
    static const bt_action by_urgency[] = {{true, BT_SEGMENT_BACKWARD, 0, 0},
                                           {true, BT_SEGMENT_FORWARD, 1, 0},
                                           {true, BT_SEGMENT_BACKWARD, 1, 0},
                                           {true, BT_SEGMENT_FORWARD, 0, 0}};
    const bool trains = s->table->trains;
    bt_action action = {0};
    for (size_t i = 0; i < BT_COUNT(by_urgency) && !action.works; i++) {
        action = by_urgency[i];
        const int32_t *done = s->states[stage].done[action.virtual_stage];
        const int room = s->states[stage].room[action.virtual_stage];
        action.micro_batch = done[action.segment];
        action.works =
            is_ready(s, stage, action) &&
            (action.segment == BT_SEGMENT_FORWARD
                 ? action.micro_batch - (trains ? done[BT_SEGMENT_WEIGHT_GRADIENT]
                                         : action.virtual_stage
                                             ? action.micro_batch
                                             : s->states[stage].done[1][BT_SEGMENT_FORWARD]) <
                       room
                 : trains);
    }
    action = action.works ? action : oldest_weight_gradient(s, stage);
    s->states[stage].done[action.virtual_stage][action.segment] += action.works;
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
    if (!action.works || own->ends > s->now)
        return (bt_action){0};
    done_at(s, bt_mesh_chunk(mesh, stage, action.virtual_stage),
            action.micro_batch)[action.segment] = s->now + 1;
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

bt_status bt_pipeline_table_fill(bt_pipeline_table *table, bt_error *err)
{
    const bt_mesh *mesh = &table->mesh;
    simulation s = {table, mesh->sizes[BT_AXIS_PIPELINE], .chunks = bt_mesh_chunks(mesh)};
    s.passes = bt_round_up(table->micro_batches, s.stages) * mesh->interleave;
    s.states = calloc((size_t)s.stages, sizeof *s.states);
    s.done_at = calloc((size_t)(s.chunks * table->micro_batches), sizeof *s.done_at);
    const int64_t total = s.states && s.done_at ? simulate(&s) : -1;
    free(s.states);
    free(s.done_at);
    const int segments = table->trains ? 2 + mesh->zero_bubble : 1;
    if (total < 0)
        return BT_OUT_OF_MEMORY(err);
    return total == table->micro_batches * s.chunks * segments
               ? BT_OK
               : BT_FAIL(err, BT_FAILED, "the pipeline would deadlock");
}
