#include "passes/pipeline_schedule.h"

#include <stdlib.h>

typedef struct {
    bool backward;
    int chunk;
    int64_t micro_batch;
} task;

typedef struct {
    int64_t done_at[2]; /* forward and backward: the slot after, or 0 */
    int stash;
} record;

typedef struct {
    int stages, interleave, chunks, own_stage;
    int64_t micro_batches;
    bool backward;
    int64_t passes;  /* of each stage in one direction, counting a short last group as full */
    int64_t *next;   /* by stage: its place in its order */
    record *records; /* by chunk and micro-batch */
    BT_ARRAY(bool) stash_in_use;
} simulation;

static record *record_of(const simulation *s, int chunk, int64_t micro_batch)
{
    return &s->records[chunk * s->micro_batches + micro_batch];
}

/* Micro-batches go in groups of the number of stages, each group through all of a stage's virtual
 * stages. */
static task nth_pass(const simulation *s, int stage, int64_t n, bool backward)
{
    int virtual_stage = (int)(n / s->stages % s->interleave);
    virtual_stage = backward ? s->interleave - 1 - virtual_stage : virtual_stage;
    return (task){backward, virtual_stage * s->stages + stage,
                  n / s->chunks * s->stages + n % s->stages};
}

/* 1F1B's order: warm-up forward passes, then one forward and one backward in turn, then the
 * remaining backward passes. */
static task nth_task(const simulation *s, int stage, int64_t n)
{
    int later = s->stages - 1 - stage;
    int64_t warmup = s->interleave == 1 ? later : 2 * later + (s->interleave - 1) * s->stages;
    warmup = s->backward ? BT_MIN(warmup, s->passes) : s->passes;
    if (n < warmup)
        return nth_pass(s, stage, n, false);
    if (n >= 2 * s->passes - warmup)
        return nth_pass(s, stage, n - s->passes, true);
    bool backward = (n - warmup) % 2;
    return nth_pass(s, stage, (n - warmup) / 2 + (backward ? 0 : warmup), backward);
}

/* False once the stage has finished. */
static bool next_task(const simulation *s, int stage, task *t)
{
    for (; s->next[stage] < (1 + s->backward) * s->passes; s->next[stage]++)
        if ((*t = nth_task(s, stage, s->next[stage])).micro_batch < s->micro_batches)
            return true;
    return false;
}

/* The chunk whose result the task needs, or -1. */
static int source_of(const simulation *s, task t)
{
    int source = t.backward ? t.chunk + 1 : t.chunk - 1;
    return source < s->chunks ? source : -1;
}

static bool is_ready(const simulation *s, task t, int64_t now)
{
    int source = source_of(s, t);
    int64_t done_at = source < 0 ? -1 : record_of(s, source, t.micro_batch)->done_at[t.backward];
    return done_at != 0 && done_at <= now;
}

static void send_for(const simulation *s, task t, bt_pipeline_slot *slot)
{
    int stash = record_of(s, source_of(s, t), t.micro_batch)->stash;
    slot->send_recvs[slot->send_recv_count++] = (bt_send_recv){
        t.backward ? BT_GRADIENT_OUT : BT_ACTIVATION_OUT, t.chunk % s->stages, stash};
    if (t.backward == s->backward)
        s->stash_in_use.items[stash] = false;
}

static bool assign_task(simulation *s, task t, bt_pipeline_slot *slot)
{
    int *stash = &record_of(s, t.chunk, t.micro_batch)->stash;
    if (!t.backward) {
        while ((size_t)*stash < s->stash_in_use.count && s->stash_in_use.items[*stash])
            ++*stash;
        if ((size_t)*stash == s->stash_in_use.count && !BT_PUSH(s->stash_in_use, false))
            return false;
    }
    /* The stash is free again after its last pass, unless that leaves something to send. */
    s->stash_in_use.items[*stash] =
        t.backward ? t.chunk > 0 : s->backward || t.chunk < s->chunks - 1;
    if (source_of(s, t) >= 0)
        slot->send_recvs[slot->send_recv_count++] = (bt_send_recv){
            t.backward ? BT_GRADIENT_IN : BT_ACTIVATION_IN, source_of(s, t) % s->stages, *stash};
    slot->backward = t.backward;
    slot->virtual_stage = t.chunk / s->stages;
    slot->stash = *stash;
    slot->micro_batch = t.micro_batch;
    return true;
}

/* Simulates all stages, up to the first slot in which none can work. */
static bool simulate(simulation *s, bt_pipeline_schedule *out)
{
    for (int64_t now = 0;; now++) {
        bt_pipeline_slot slot = {0};
        task t, own = {0};
        bool anyone_works = false;
        for (int stage = 0; stage < s->stages; stage++) {
            if (!next_task(s, stage, &t) || !is_ready(s, t, now))
                continue;
            anyone_works = true;
            s->next[stage]++;
            record_of(s, t.chunk, t.micro_batch)->done_at[t.backward] = now + 1;
            if (stage == s->own_stage)
                own = t, slot.works = true;
            else if (source_of(s, t) >= 0 && source_of(s, t) % s->stages == s->own_stage)
                send_for(s, t, &slot);
        }
        if (!anyone_works)
            return true;
        if ((slot.works && !assign_task(s, own, &slot)) || !BT_PUSH(out->slots, slot))
            return false;
    }
}

bt_status bt_pipeline_schedule_create(const bt_mesh *mesh, int64_t micro_batches, bool backward,
                                      bt_pipeline_schedule *out, bt_error *err)
{
    *out = (bt_pipeline_schedule){0};
    simulation s = {
        .stages = mesh->sizes[BT_AXIS_PIPELINE],
        .interleave = mesh->interleave,
        .chunks = bt_mesh_chunks(mesh),
        .own_stage = bt_mesh_index(mesh, BT_AXIS_PIPELINE),
        .micro_batches = micro_batches,
        .backward = backward,
    };
    s.passes = bt_round_up(micro_batches, s.stages) * s.interleave;
    s.next = calloc((size_t)s.stages, sizeof *s.next);
    s.records = calloc((size_t)(s.chunks * micro_batches), sizeof *s.records);
    bt_status status = s.next && s.records && simulate(&s, out) ? BT_OK : BT_OUT_OF_MEMORY(err);
    task left;
    for (int stage = 0; status == BT_OK && stage < s.stages; stage++)
        if (next_task(&s, stage, &left))
            status = BT_FAIL(err, BT_FAILED, "pipeline stage %d would deadlock", stage);
    out->stashes = (int)s.stash_in_use.count;
    free(s.next);
    free(s.records);
    free(s.stash_in_use.items);
    return status;
}

double bt_pipeline_schedule_bubble(const bt_pipeline_schedule *schedule)
{
    double idle = 0;
    BT_EACH(slot, schedule->slots)
        idle += !slot->works;
    return idle / (double)schedule->slots.count;
}
