/* Layouts are tried by their model-parallel degree (tensor x context x pipeline), from one up.
 * Model parallelism costs time, so the search ends at the first degree that brings nothing
 * better. */
#include "planner/choice.h"

#include <stdio.h>

typedef struct {
    bt_spec_parallel parallel;
    bt_mesh mesh;
    double cost;
} candidate;

typedef struct {
    const bt_spec *spec;
    const bt_machine *machine;
    int64_t per_node;
    int tried, fitting;
    candidate best, second;
} search;

static void try_layout(search *s, bt_spec_parallel parallel)
{
    bt_spec spec = *s->spec;
    bt_estimate estimate = {.machine = *s->machine};
    bt_error ignored;
    spec.parallel = parallel;
    if (!bt_spec_layout_works(&spec, parallel, spec.resources.ranks, &ignored))
        return;
    s->tried++;
    if (bt_estimate_layout(&spec, true, &estimate, &ignored) != BT_OK || !estimate.fits)
        return;
    candidate found = {parallel, estimate.mesh, estimate.step_seconds};
    bool wins = s->fitting++ == 0 || found.cost < s->best.cost;
    if (wins || s->fitting == 2 || found.cost < s->second.cost)
        s->second = wins ? s->best : found;
    if (wins)
        s->best = found;
}

/* Tries ZeRO 1 and 3 only: ZeRO 1 sends no more than DDP does, and ZeRO 2 nearly as much as ZeRO
 * 3. */
static void try_zero_and_experts(search *s, bt_spec_parallel p)
{
    int64_t replicas = s->spec->resources.ranks / (p.tensor * p.pipeline);
    int64_t most = BT_MIN(s->per_node / p.tensor,
                          BT_MAX(bt_model_size(&s->spec->model, "num_local_experts"), 1));
    for (p.expert = 1; p.expert <= most; p.expert *= 2)
        for (p.zero = replicas > 1; p.zero <= (replicas > 1 ? 3 : 0); p.zero += 2)
            try_layout(s, p);
}

/* Tensor and context ranks stay within a node. */
static void try_model_parallel(search *s, int64_t model_parallel)
{
    bt_spec_parallel p = {.interleave = 1};
    for (p.tensor = 1; p.tensor <= model_parallel; p.tensor++) {
        for (p.context = 1; p.tensor * p.context <= BT_MIN(model_parallel, s->per_node);
             p.context++) {
            p.pipeline = model_parallel / (p.tensor * p.context);
            if (model_parallel % (p.tensor * p.context) == 0 &&
                s->per_node % (p.tensor * p.context) == 0)
                try_zero_and_experts(s, p);
        }
    }
}

bt_choice bt_choose_layout(const bt_spec *spec, const bt_machine *machine)
{
    int64_t ranks = spec->resources.ranks;
    search s = {spec, machine, .per_node = BT_MAX(1, ranks / spec->resources.nodes)};
    for (int64_t model_parallel = 1; model_parallel <= ranks; model_parallel++) {
        const search before = s;
        if (ranks % model_parallel == 0)
            try_model_parallel(&s, model_parallel);
        if (before.fitting > 0 && s.fitting > before.fitting && s.best.cost == before.best.cost)
            break;
    }
    bt_choice choice = {s.fitting > 0, .parallel = s.best.parallel};
    if (s.fitting > 1)
        snprintf(choice.reason, sizeof choice.reason,
                 "of %d layouts tried, %d fit, and this one has the shortest estimated step; the "
                 "next (%s) would take %.0f%% longer",
                 s.tried, s.fitting, bt_mesh_text(&s.second.mesh).text,
                 100 * (s.second.cost / s.best.cost - 1));
    else
        snprintf(choice.reason, sizeof choice.reason, "of %d layouts tried, %s fits", s.tried,
                 s.fitting ? "only this one" : "none");
    return choice;
}
