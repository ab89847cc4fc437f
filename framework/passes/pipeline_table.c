/* Fills the table of actions, by simulating all stages a slot at a time. Each action takes one. */
#include <stdlib.h>

#include "passes/pipeline_schedule.h"

typedef struct {
    int64_t taken;                     /* under 1F1B: its place in its order */
    int32_t done[2][BT_SEGMENT_COUNT]; /* under ZB-V: by virtual stage, the micro-batches so far */
} stage_state;

typedef struct {
    bt_pipeline_table *table;
    int stages, chunks;
    int64_t passes; /* of each stage in one direction, counting a short last group as full */
    int32_t now;
    stage_state *states;
    /* By chunk and micro-batch: the slot after an action's, or 0 until it runs. */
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

static bt_action oldest_weight_gradient(const simulation *s, int stage)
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
        next = ready < since ? a : next;
        since = BT_MIN(ready, since);
    }
    return next;
}

/* A chunk may have as many micro-batches in flight as there are chunks from it on, less one on the
 * way out. That is twice the stages on every rank, and so the memory of 1F1B's first stage. A
 * rank's two chunks share the stashes that are spared in proportion. */
int bt_zero_bubble_room(const bt_pipeline_table *table, int chunk)
{
    const int chunks = bt_mesh_chunks(&table->mesh), stashes = chunks - table->spared_stashes;
    const int stage = bt_mesh_stage_of_chunk(&table->mesh, chunk);
    const int on_way_back = BT_MAX((stashes * (stage + 1) + chunks / 2) / (chunks + 1), 1);
    return chunk == stage ? stashes - on_way_back : on_way_back;
}

/* Without training, a micro-batch leaves the first chunk's room when it has passed the second. */
static bool has_room(const simulation *s, int stage, bt_action forward)
{
    const stage_state *own = &s->states[stage];
    const int v = forward.virtual_stage;
    const int32_t left = s->table->trains ? own->done[v][BT_SEGMENT_WEIGHT_GRADIENT]
                                          : own->done[1][BT_SEGMENT_FORWARD];
    return forward.micro_batch - left <
           bt_zero_bubble_room(s->table, bt_mesh_chunk(&s->table->mesh, stage, v));
}

/* The most urgent pass that is ready. Weight gradients fill the time in which a stage would idle.
 */
static bt_action choose_zero_bubble(const simulation *s, int stage)
{
    static const bt_action by_urgency[] = {{true, BT_SEGMENT_BACKWARD, .virtual_stage = 0},
                                           {true, BT_SEGMENT_FORWARD, .virtual_stage = 1},
                                           {true, BT_SEGMENT_BACKWARD, .virtual_stage = 1},
                                           {true, BT_SEGMENT_FORWARD, .virtual_stage = 0}};
    for (size_t i = 0; i < BT_COUNT(by_urgency); i++) {
        bt_action pass = by_urgency[i];
        pass.micro_batch = s->states[stage].done[pass.virtual_stage][pass.segment];
        if (is_ready(s, stage, pass) &&
            (pass.segment == BT_SEGMENT_FORWARD ? has_room(s, stage, pass) : s->table->trains))
            return pass;
    }
    return oldest_weight_gradient(s, stage);
}

static bt_action advance(const simulation *s, int stage)
{
    const bt_mesh *mesh = &s->table->mesh;
    const bt_action action = (mesh->zero_bubble ? choose_zero_bubble : choose_1f1b)(s, stage);
    if (action.works)
        done_at(s, bt_mesh_chunk(mesh, stage, action.virtual_stage),
                action.micro_batch)[action.segment] = s->now + 1;
    if (action.works && mesh->zero_bubble)
        s->states[stage].done[action.virtual_stage][action.segment]++;
    return action;
}

/* Returns the number of actions, or -1 if memory runs out. */
static int64_t simulate(simulation *s)
{
    bt_pipeline_table *table = s->table;
    for (int64_t total = 0;; s->now++) {
        const int64_t before = total;
        for (int stage = 0; stage < s->stages; stage++) {
            const bt_action action = advance(s, stage);
            if (!BT_PUSH(table->actions, action))
                return -1;
            total += action.works;
        }
        if (total == before) {
            table->actions.count -= (size_t)s->stages;
            return total;
        }
    }
}

bt_status bt_pipeline_table_fill(bt_pipeline_table *table, bt_error *err)
{
    const bt_mesh *mesh = &table->mesh;
    table->actions.count = 0;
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
