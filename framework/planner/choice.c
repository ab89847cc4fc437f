/* A best-first branch and bound. Each layout has a lower bound on its step time. The most promising
 * is simulated, which either raises its bound or gives its estimate, and the search ends when no
 * bound is below the best estimate. Bounds do not know how much communication is exposed, so the
 * order allows for what simulations have shown of that, and for a deep model the search also ends
 * when it has long found nothing better. */
#include "planner/choice.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "planner/lower_bound.h"
#include "train/auto_micro_batch.h"

typedef struct {
    bt_spec spec; /* with the fastest micro-batch and recompute that may still fit */
    bt_mesh mesh;
    bt_fitting fitting;
    size_t room;
    double least_seconds;       /* infinite once it is ruled out or has its estimate */
    double least_later_seconds; /* with any lighter micro-batch and recompute */
    double gap;                 /* the expected ratio of its estimate to its bound */
    bool simulated, knows_gap;
} candidate;

typedef struct {
    const bt_spec *spec;
    const bt_machine *machine;
    int64_t per_node;
    BT_ARRAY(candidate) candidates;
    bool out_of_memory;
    bt_job_profile profile;
} search;

static void add_layout(search *s, bt_spec_parallel parallel)
{
    candidate c = {.spec = *s->spec, .gap = 1};
    c.spec.parallel = parallel;
    if (!bt_spec_layout_works(&c.spec, parallel, c.spec.resources.ranks, &(bt_error){0}))
        return;
    c.mesh = bt_mesh_of(&c.spec, (int)c.spec.resources.ranks, 0);
    c.fitting = bt_fitting_start(&c.spec, &c.mesh);
    c.room = bt_layout_room(s->machine, &c.spec, &c.mesh);
    s->out_of_memory |= !BT_PUSH(s->candidates, c);
}

/* Adds ZeRO 1 and 3 only: ZeRO 1 sends no more than DDP does, and ZeRO 2 nearly as much as ZeRO
 * 3. */
static void add_zero_and_experts(search *s, bt_spec_parallel p)
{
    int64_t replicas = s->spec->resources.ranks / (p.tensor * p.pipeline);
    int64_t most = BT_MIN(s->per_node / p.tensor,
                          BT_MAX(bt_model_size(&s->spec->model, "num_local_experts"), 1));
    for (p.expert = 1; p.expert <= most; p.expert *= 2)
        for (p.zero = replicas > 1; p.zero <= (replicas > 1 ? 3 : 0); p.zero += 2)
            add_layout(s, p);
}

/* Only a long sequence has enough attention to hide the keys' trip between nodes. */
static bool fills_nodes(const search *s, bt_spec_parallel p)
{
    enum { LEAST_TOKENS = 8192 };
    const int64_t parts = p.tensor * p.context;
    return s->per_node % parts == 0 || (parts % s->per_node == 0 && s->per_node % p.tensor == 0 &&
                                        s->spec->data.sequence / parts >= LEAST_TOKENS);
}

static void add_model_parallel(search *s, int64_t model_parallel)
{
    bt_spec_parallel p = s->spec->parallel;
    p.data = p.shard = 0;
    p.interleave = 1;
    for (p.tensor = 1; p.tensor <= model_parallel; p.tensor++) {
        for (p.context = 1; p.tensor * p.context <= model_parallel; p.context++) {
            p.pipeline = model_parallel / (p.tensor * p.context);
            if (model_parallel % (p.tensor * p.context) == 0 && fills_nodes(s, p))
                add_zero_and_experts(s, p);
        }
    }
}

/* Estimates are too rough to give up plain data parallelism for a small gain. The search compares
 * step times multiplied by this. */
static double handicap(const bt_mesh *mesh)
{
    const bool is_plain =
        mesh->sizes[BT_AXIS_DATA] == bt_mesh_ranks(mesh) && mesh->zero <= 1 && mesh->expert <= 1;
    return is_plain ? 1 : 1.15;
}

static double seconds_of(const bt_choice *choice)
{
    const bt_estimate *estimate = &choice->estimate;
    return estimate->fits ? handicap(&estimate->mesh) * estimate->step_seconds : INFINITY;
}

/* Skips the micro-batches that cannot fit. Any later choice may be the first that does, and may be
 * faster than an earlier one, so the bound is the least of theirs. */
static void update_bound(search *s, candidate *c)
{
    bt_spec trial = c->spec;
    c->least_seconds = c->least_later_seconds = INFINITY;
    do {
        const bt_lower_bound bound = bt_lower_bound_of(&s->profile, s->machine, &trial, &c->mesh);
        if (bound.memory_bytes > (double)c->room)
            continue;
        if (isinf(c->least_seconds))
            c->spec = trial;
        else
            c->least_later_seconds = fmin(c->least_later_seconds, bound.step_seconds);
        c->least_seconds = fmin(c->least_seconds, bound.step_seconds);
    } while (bt_fitting_lighten(&c->fitting, &trial.train));
}

/* The gap comes mostly from the collectives inside a block, and grows with their degrees. So a
 * candidate expects the least gap that its own degrees have shown, or until then the largest that
 * lower degrees expect. */
static void share_gap(search *s, const candidate *simulated, double gap)
{
    const bt_spec_parallel *own = &simulated->spec.parallel;
    BT_EACH(c, s->candidates) {
        const bt_spec_parallel *p = &c->spec.parallel;
        if (p->tensor == own->tensor && p->context == own->context && p->expert == own->expert) {
            c->gap = c->knows_gap ? fmin(c->gap, gap) : gap;
            c->knows_gap = true;
        }
    }
    BT_EACH(c, s->candidates) {
        if (c->knows_gap)
            continue;
        const bt_spec_parallel *p = &c->spec.parallel;
        c->gap = 1;
        BT_EACH(other, s->candidates) {
            const bt_spec_parallel *lower = &other->spec.parallel;
            if (other->simulated && lower->tensor <= p->tensor && lower->context <= p->context &&
                lower->expert <= p->expert)
                c->gap = fmax(c->gap, other->gap);
        }
    }
}

/* Simulates the candidate's stages until one does not fit, or shows that it cannot win. */
static void simulate(search *s, candidate *c, bt_choice *best)
{
    const double to_beat = seconds_of(best) / handicap(&c->mesh);
    bt_estimate estimate = {*s->machine, c->mesh, .fits = true};
    const double bound = c->least_seconds;
    c->simulated = true;
    c->least_seconds = INFINITY;
    if (bt_estimate_step(&c->spec, c->room, c->least_later_seconds >= to_beat ? to_beat : INFINITY,
                         &estimate, &(bt_error){0}) != BT_OK)
        return;
    share_gap(s, c, bound > 0 ? fmax(estimate.step_seconds / bound, 1) : 1);
    if (bt_memory_total(estimate.memory) <= c->room) {
        if (estimate.step_seconds < to_beat)
            *best = (bt_choice){c->spec, estimate};
    } else if (bt_fitting_lighten_to_fit(&c->fitting, &c->spec.train, estimate.memory, c->room)) {
        update_bound(s, c);
    }
}

/* Of those that their bounds do not rule out. */
static candidate *most_promising(const search *s, double best_seconds)
{
    candidate *found = NULL;
    double least = INFINITY;
    BT_EACH(c, s->candidates) {
        const double bound = handicap(&c->mesh) * c->least_seconds;
        const double expected = bound < best_seconds ? bound * c->gap : INFINITY;
        if (expected < least) {
            least = expected;
            found = c;
        }
    }
    return found;
}

static void find_best(search *s, bt_choice *best)
{
    BT_EACH(c, s->candidates)
        update_bound(s, c);
    enum { PATIENCE_LAYERS = 800 };
    int64_t in_vain = 0;
    for (candidate *c; in_vain < PATIENCE_LAYERS && (c = most_promising(s, seconds_of(best)));) {
        const double before = seconds_of(best);
        simulate(s, c, best);
        in_vain = isinf(before) || seconds_of(best) < before ? 0 : in_vain + s->profile.cut.blocks;
    }
    int simulated = 0;
    BT_EACH(c, s->candidates)
        simulated += c->simulated;
    const bool gave_up = most_promising(s, seconds_of(best));
    char *reason = best->estimate.reason;
    if (best->estimate.fits)
        snprintf(reason, sizeof best->estimate.reason,
                 "of %zu layouts, this one has the shortest estimated step that fits, with 15%% "
                 "added to any but plain data parallelism; the planner "
                 "simulated %d, and %s",
                 s->candidates.count, simulated,
                 gave_up ? "stopped when they got no faster, so a faster one may exist"
                         : "ruled out the rest as too large or slower");
    else
        snprintf(reason, sizeof best->estimate.reason, "of %zu layouts tried, none fits",
                 s->candidates.count);
}

bt_status bt_choose_layout(const bt_spec *spec, const bt_machine *machine, bt_choice *out,
                           bt_error *err)
{
    const int64_t ranks = spec->resources.ranks;
    search s = {spec, machine, .per_node = BT_MAX(1, ranks / spec->resources.nodes)};
    *out = (bt_choice){.estimate.machine = *machine};
    for (int64_t model_parallel = 1; model_parallel <= ranks; model_parallel++)
        if (ranks % model_parallel == 0)
            add_model_parallel(&s, model_parallel);
    int64_t largest = 1;
    BT_EACH(c, s.candidates)
        largest = BT_MAX(largest, c->fitting.largest);
    s.profile = bt_job_profile_start(spec, largest);
    if (!s.out_of_memory)
        find_best(&s, out);
    bt_job_profile_release(&s.profile);
    free(s.candidates.items);
    return s.out_of_memory ? BT_OUT_OF_MEMORY(err) : BT_OK;
}
