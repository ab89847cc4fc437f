#include "planner/timeline.h"

#include <math.h>
#include <stdlib.h>

typedef struct {
    const bt_stage_times *times;           /* its own, or those of a stage like it */
    double scales[BT_SPEC_INTERLEAVE_MAX]; /* its chunks' costs over that one's */
    double compute, transfers, posted;     /* when its streams end, and when its group started */
    double reductions;
} stage;

/* A middle stage is the best model for the others, as it has neither the embedding nor the head. */
static void find_times(const bt_timeline *t, stage *stages)
{
    const int count = t->mesh.sizes[BT_AXIS_PIPELINE];
    int model = 0;
    for (int s = count - 2; s > 0; s--)
        model = t->stages[s].busy.seconds > 0 ? s : model;
    for (int s = 0; s < count; s++) {
        const int like = t->stages[s].busy.seconds > 0 ? s : model;
        stages[s].times = &t->stages[like];
        for (int v = 0; v < t->mesh.interleave; v++)
            stages[s].scales[v] =
                like == s ? 1
                          : bt_chunk_seconds(t->cut, bt_mesh_chunk(&t->mesh, s, v)) /
                                bt_chunk_seconds(t->cut, bt_mesh_chunk(&t->mesh, like, v));
    }
}

typedef struct {
    const bt_timeline *timeline;
    const bt_pipeline_table *table;
    stage *stages;
    double (*arrivals)[2]; /* by chunk and micro-batch: of the activation and the gradient */
    bool is_free;          /* communication */
} playing;

static double *arrival_of(const playing *p, int chunk, bt_action action)
{
    return &p->arrivals[chunk * p->table->micro_batches + action.micro_batch][action.segment];
}

static int receiver_of(const playing *p, int sender, bt_action action)
{
    const int chunk = bt_action_target(p->table, sender, action);
    return chunk == BT_NO_CHUNK ? sender : bt_mesh_stage_of_chunk(&p->table->mesh, chunk);
}

/* A stage's transfers of one slot are a group, which starts after the last group and after the
 * action that it sends for, and ends with its slowest partner. */
static void transfer(const playing *p, const bt_action *actions, int count)
{
    for (int s = 0; s < count; s++)
        p->stages[s].posted = fmax(p->stages[s].transfers,
                                   receiver_of(p, s, actions[s]) != s ? p->stages[s].compute : 0);
    for (int s = 0; s < count; s++) {
        stage *from = &p->stages[s], *to = &p->stages[receiver_of(p, s, actions[s])];
        const double end = fmax(from->posted, to->posted) + p->timeline->transfer_seconds;
        if (from != to) {
            from->transfers = fmax(from->transfers, end);
            to->transfers = fmax(to->transfers, end);
        }
    }
    for (int s = 0; s < count; s++) {
        const int chunk = bt_action_target(p->table, s, actions[s]),
                  receiver = receiver_of(p, s, actions[s]);
        if (chunk != BT_NO_CHUNK)
            *arrival_of(p, chunk, actions[s]) =
                p->is_free || receiver == s ? p->stages[s].compute : p->stages[receiver].transfers;
    }
}

static double pick(const playing *p, bt_duration duration)
{
    return p->is_free ? duration.compute : duration.seconds;
}

static void act(const playing *p, int s, bt_action a)
{
    const bt_pipeline_table *table = p->table;
    stage *own = &p->stages[s];
    const int v = a.virtual_stage;
    const unsigned place = bt_first_or_last(a.micro_batch, 0, table->micro_batches);
    if (bt_action_source(table, s, a) != BT_NO_CHUNK)
        own->compute = fmax(own->compute, *arrival_of(p, bt_mesh_chunk(&table->mesh, s, v), a));
    own->compute = fmax(own->compute, p->is_free ? 0 : own->times->gathered_at[v]) +
                   own->scales[v] * pick(p, own->times->actions[v][a.segment][place]);
    if (!p->is_free && (place & BT_LAST_MICRO_BATCH) &&
        a.segment == BT_SEGMENT_BACKWARD + table->mesh.zero_bubble)
        own->reductions =
            fmax(own->reductions, own->compute) + own->scales[v] * own->times->reduction[v];
}

/* The gradient norm makes every stage's update wait for the last backward pass. */
static double play(const playing *p)
{
    const bt_pipeline_table *table = p->table;
    const int count = table->mesh.sizes[BT_AXIS_PIPELINE];
    for (int s = 0; s < count; s++)
        p->stages[s].compute = p->stages[s].transfers = p->stages[s].reductions = 0;
    for (size_t first = 0; first < table->actions.count; first += (size_t)count) {
        const bt_action *actions = table->actions.items + first;
        for (int s = 0; s < count; s++)
            if (actions[s].works)
                act(p, s, actions[s]);
        transfer(p, actions, count);
    }
    double passes = 0, update = 0;
    for (int s = 0; s < count; s++) {
        passes = fmax(passes, fmax(p->stages[s].compute, p->stages[s].reductions));
        update = fmax(update, pick(p, p->stages[s].times->update));
    }
    return passes + update;
}

bt_status bt_timeline_play(const bt_timeline *timeline, bt_duration *step, bt_error *err)
{
    const bt_mesh *mesh = &timeline->mesh;
    const size_t stages = (size_t)mesh->sizes[BT_AXIS_PIPELINE];
    if (stages == 1) {
        *step = timeline->stages[0].busy;
        return BT_OK;
    }
    playing p = {timeline, timeline->table, calloc(stages, sizeof *p.stages),
                 .arrivals = calloc((size_t)(bt_mesh_chunks(mesh) * timeline->table->micro_batches),
                                    sizeof *p.arrivals)};
    const bool allocated = p.stages && p.arrivals;
    if (allocated) {
        find_times(timeline, p.stages);
        step->seconds = play(&p);
        p.is_free = true;
        step->compute = play(&p);
    }
    free(p.stages);
    free(p.arrivals);
    return allocated ? BT_OK : BT_OUT_OF_MEMORY(err);
}
