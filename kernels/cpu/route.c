#include "kernels/cpu/functions.h"

typedef struct {
    float logits[BT_MAX_EXPERTS], p[BT_MAX_EXPERTS];
} softmax;

static void take_softmax(reals logits, int64_t experts, softmax *s)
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
}

static void take_gates(const softmax *s, const int32_t *choices, int64_t top_k, float *gates)
{
    float sum = 0;
    for (int64_t c = 0; c < top_k; c++)
        sum += s->p[choices[c]];
    for (int64_t c = 0; c < top_k; c++)
        gates[c] = s->p[choices[c]] / sum;
}

static void choose_experts(const softmax *s, int64_t experts, int64_t top_k, int32_t *choices)
{
    uint32_t ranks[BT_MAX_EXPERTS] = {0};
    for (int32_t expert = 0; expert < experts; expert++)
        ranks[expert] = bt_logit_rank(s->logits[expert]);
    for (int64_t c = 0; c < top_k; c++) {
        int32_t best = 0;
        for (int32_t expert = 1; expert < experts; expert++)
            best = ranks[expert] > ranks[best] ? expert : best;
        choices[c] = best;
        ranks[best] = 0;
    }
}

bt_fault ISA(route)(const bt_route_args *args, const bt_launch *launch)
{
    const int64_t experts = args->experts, top_k = args->top_k;
#pragma omp parallel for num_threads(threads_for(launch, args->batch * args->sequence * experts))
    for (int64_t sample = 0; sample < args->batch; sample++) {
        double importance[BT_MAX_EXPERTS] = {0};
        float *tallies = memset(args->load + sample * experts, 0, experts * sizeof(float));
        for (int64_t t = sample * args->sequence; t < (sample + 1) * args->sequence; t++) {
            softmax s = {0};
            int32_t *choices = args->choices + t * top_k;
            take_softmax(reals_at(args->logits, args->type, t * experts), experts, &s);
            choose_experts(&s, experts, top_k, choices);
            take_gates(&s, choices, top_k, args->gates + t * top_k);
            for (int64_t c = 0; c < top_k; c++)
                tallies[choices[c]]++;
            for (int64_t expert = 0; expert < experts; expert++)
                importance[expert] += s.p[expert];
        }
        for (int64_t expert = 0; expert < experts; expert++)
            args->importance[sample * experts + expert] = (float)importance[expert];
    }
    return NULL;
}

/* Turns the probabilities of a softmax into the gradient of its logits. */
static void differentiate_softmax(float *p, const float *d_p, int64_t count)
{
    float mean = 0;
    for (int64_t i = 0; d_p && i < count; i++)
        mean += p[i] * d_p[i];
    for (int64_t i = 0; i < count; i++)
        p[i] = d_p ? p[i] * (d_p[i] - mean) : 0;
}

bt_fault ISA(route_backward)(const bt_route_backward_args *args, const bt_launch *launch)
{
    const int64_t experts = args->experts, top_k = args->top_k;
    const int64_t tokens = args->batch * args->sequence;
#pragma omp parallel for num_threads(threads_for(launch, tokens *experts))
    for (int64_t t = 0; t < tokens; t++) {
        softmax s = {0};
        float gates[BT_MAX_TOP_K];
        const int32_t *choices = args->choices + t * top_k;
        const float *d_importance = args->d_importance;
        take_softmax(reals_at(args->logits, args->type, t * experts), experts, &s);
        take_gates(&s, choices, top_k, gates);
        differentiate_softmax(gates, args->d_gates + t * top_k, top_k);
        differentiate_softmax(
            s.p, d_importance ? d_importance + t / args->sequence * experts : NULL, experts);
        for (int64_t c = 0; c < top_k; c++)
            s.p[choices[c]] += gates[c];
        for (int64_t i = 0; i < experts; i += LANES)
            store(reals_at(args->d_logits, args->type, t * experts), i, experts, get(s.p + i));
    }
    return NULL;
}
