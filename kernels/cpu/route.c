/* MoE routing: each token's scores, its top-k choice and its gates. */
#include "kernels/cpu/functions.h"
#include "kernels/experts.h"

/* Only the first `experts` of each array are used, with padding to whole vectors. */
typedef struct {
    float logits[BT_MAX_EXPERTS], p[BT_MAX_EXPERTS];
    float sum; /* of p; a softmax's is exactly 1 */
} scores;

static void take_softmax(reals logits, int64_t experts, scores *s)
{
    vector largest = splat(-INFINITY), total = splat(0);
    for (int64_t i = 0; i < experts; i += LANES) {
        const vector x = choose(lanes_before(i, experts), load(logits, i, experts), largest);
        put(s->logits + i, x);
        largest = maximum(largest, x);
    }
    const float shift = maximum_of_lanes(largest);
    for (int64_t i = 0; i < experts; i += LANES) {
        put(s->p + i, only(lanes_before(i, experts), exponential(get(s->logits + i) - shift)));
        total += get(s->p + i);
    }
    const float sum = sum_of_lanes(total);
    for (int64_t i = 0; i < experts; i += LANES)
        put(s->p + i, get(s->p + i) / sum);
    s->sum = 1;
}

static void take_sigmoids(reals logits, int64_t experts, scores *s)
{
    vector total = splat(0);
    for (int64_t i = 0; i < experts; i += LANES) {
        put(s->logits + i, load(logits, i, experts));
        put(s->p + i, only(lanes_before(i, experts), sigmoid(get(s->logits + i))));
        total += get(s->p + i);
    }
    s->sum = sum_of_lanes(total) + BT_ROUTE_EPSILON;
}

/* The chosen scores, over their sum if `normalized`. */
static void take_gates(const scores *s, const int32_t *choices, int64_t top_k, bool normalized,
                       float *gates)
{
    float sum = 0;
    for (int64_t c = 0; c < top_k; c++)
        sum += s->p[choices[c]];
    for (int64_t c = 0; c < top_k; c++)
        gates[c] = s->p[choices[c]] / (normalized ? sum + BT_ROUTE_EPSILON : 1);
}

/* The first index of the greatest rank, which is then struck out. */
static int32_t take_best(uint32_t *ranks, int64_t count)
{
    int32_t best = 0;
    for (int32_t i = 1; i < count; i++)
        best = ranks[i] > ranks[best] ? i : best;
    ranks[best] = 0;
    return best;
}

/* Strikes out the experts of all but the best groups. */
static void limit_to_groups(const bt_route_args *args, const float *biased, uint32_t *ranks)
{
    const int64_t size = args->experts / args->groups;
    uint32_t group_ranks[BT_MAX_EXPERT_GROUPS] = {0};
    for (int64_t group = 0; group < args->groups; group++) {
        float best = -INFINITY, second = -INFINITY;
        for (int64_t expert = group * size; expert < (group + 1) * size; expert++) {
            second = fmaxf(second, fminf(best, biased[expert]));
            best = fmaxf(best, biased[expert]);
        }
        group_ranks[group] = bt_logit_rank(best + second);
    }
    for (int64_t i = 0; i < args->top_groups; i++)
        take_best(group_ranks, args->groups);
    for (int64_t group = 0; group < args->groups; group++)
        if (group_ranks[group])
            memset(ranks + group * size, 0, size * sizeof *ranks);
}

/* With no bias the logits give the order, as they stay apart where the scores round alike. */
static void choose_experts(const bt_route_args *args, const scores *s, int32_t *choices)
{
    float biased[BT_MAX_EXPERTS] = {0};
    uint32_t ranks[BT_MAX_EXPERTS] = {0};
    for (int32_t expert = 0; expert < args->experts; expert++) {
        biased[expert] = s->p[expert] + (args->bias ? args->bias[expert] : 0);
        ranks[expert] = bt_logit_rank(args->bias ? biased[expert] : s->logits[expert]);
    }
    if (bt_route_is_grouped(args))
        limit_to_groups(args, biased, ranks);
    for (int64_t c = 0; c < args->top_k; c++)
        choices[c] = take_best(ranks, args->experts);
}

static void route_sample(const bt_route_args *args, int64_t sample)
{
    const int64_t experts = args->experts, top_k = args->top_k;
    const float gate_scale = args->gate_scale != 0 ? args->gate_scale : 1;
    double importance[BT_MAX_EXPERTS] = {0};
    scores s = {0};
    float *counts = memset(args->load + sample * experts, 0, experts * sizeof(float));
    for (int64_t t = sample * args->sequence; t < (sample + 1) * args->sequence; t++) {
        int32_t *choices = args->choices + t * top_k;
        float *gates = args->gates + t * top_k;
        (args->sigmoid ? take_sigmoids : take_softmax)(
            reals_at(args->logits, args->type, t * experts), experts, &s);
        choose_experts(args, &s, choices);
        take_gates(&s, choices, top_k, !args->unnormalized, gates);
        for (int64_t c = 0; c < top_k; c++) {
            gates[c] *= gate_scale;
            counts[choices[c]]++;
        }
        for (int64_t expert = 0; expert < experts; expert++)
            importance[expert] += s.p[expert] / s.sum;
    }
    for (int64_t expert = 0; expert < experts; expert++)
        args->importance[sample * experts + expert] = (float)importance[expert];
}

bt_fault ISA(route)(const bt_route_args *args, const bt_launch *launch)
{
    const bt_fault fault = bt_route_fault(args);
    if (fault)
        return fault;
#pragma omp parallel for num_threads(                                                              \
    threads_for(launch, args->batch * args->sequence * args->experts))
    for (int64_t sample = 0; sample < args->batch; sample++)
        route_sample(args, sample);
    return NULL;
}

/* Turns p = s / sum(s) into the gradient of ln s, which for a softmax is that of its logits. */
static void differentiate_normalized(float *p, const float *d_p, int64_t count)
{
    float mean = 0;
    for (int64_t i = 0; d_p && i < count; i++)
        mean += p[i] * d_p[i];
    for (int64_t i = 0; i < count; i++)
        p[i] = d_p ? p[i] * (d_p[i] - mean) : 0;
}

/* It finds the gradient of each score's logarithm. That logarithm's own slope is 1 - s for a
 * sigmoid. For a softmax, the sum of all those gradients comes off in proportion to the scores. */
static void differentiate_token(const bt_route_backward_args *args, int64_t t, scores *s)
{
    const int64_t experts = args->experts, top_k = args->top_k;
    const int32_t *choices = args->choices + t * top_k;
    const float *d_gates = args->d_gates + t * top_k, *d_importance = args->d_importance;
    const float gate_scale = args->gate_scale != 0 ? args->gate_scale : 1;
    float gates[BT_MAX_TOP_K] = {0}, d_logs[BT_MAX_EXPERTS] = {0}, sum = 0;
    (args->sigmoid ? take_sigmoids : take_softmax)(reals_at(args->logits, args->type, t * experts),
                                                   experts, s);
    take_gates(s, choices, top_k, !args->unnormalized, gates);
    for (int64_t c = 0; args->unnormalized && c < top_k; c++)
        sum += gates[c] *= d_gates[c];
    if (!args->unnormalized)
        differentiate_normalized(gates, d_gates, top_k);
    for (int64_t i = 0; i < experts; i += LANES)
        put(d_logs + i, get(s->p + i) / s->sum);
    differentiate_normalized(
        d_logs, d_importance ? d_importance + t / args->sequence * experts : NULL, experts);
    for (int64_t c = 0; c < top_k; c++)
        d_logs[choices[c]] += gates[c] * gate_scale;
    for (int64_t i = 0; i < experts; i += LANES) {
        const vector d_log = get(d_logs + i), p = get(s->p + i);
        store(reals_at(args->d_logits, args->type, t * experts), i, experts,
              args->sigmoid ? d_log * (1 - p) : d_log - p * (sum * gate_scale));
    }
}

bt_fault ISA(route_backward)(const bt_route_backward_args *args, const bt_launch *launch)
{
    const int64_t tokens = args->batch * args->sequence;
#pragma omp parallel num_threads(threads_for(launch, tokens * args->experts))
    {
        scores s = {0};
#pragma omp for
        for (int64_t t = 0; t < tokens; t++)
            differentiate_token(args, t, &s);
    }
    return NULL;
}
