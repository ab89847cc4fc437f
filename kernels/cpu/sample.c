/* Sampling a token: greedy, or with temperature, top-k and top-p. */
#include "kernels/cpu/functions.h"

typedef struct {
    reals logits;
    int64_t count;
    float greatest;
} field;

static float logit_of(const field *f, int64_t token)
{
    if (f->logits.type == BT_REAL_F32)
        return ((const float *)f->logits.data)[token];
    return bt_bits_float((uint32_t)((const uint16_t *)f->logits.data)[token] << 16);
}

/* The likeliest token of those that rank behind `after`, which is -1 for none. */
static int32_t likeliest(const field *f, int32_t after)
{
    const float limit = after < 0 ? INFINITY : logit_of(f, after);
    int32_t best = -1;
    float greatest = -INFINITY;
    for (int32_t token = 0; token < f->count; token++) {
        const float logit = logit_of(f, token);
        if ((logit > greatest || best < 0) && (logit < limit || (logit == limit && token > after)))
            best = token, greatest = logit;
    }
    return best < 0 ? 0 : best;
}

INLINE vector weights_at(const field *f, int64_t first, float temperature)
{
    const vector logits = load(f->logits, first, f->count);
    return only(lanes_before(first, f->count), exponential((logits - f->greatest) / temperature));
}

/* Of the weights from `least` up: their sum, or their number. */
static double total_from(const field *f, float temperature, float least, bool counting)
{
    double total = 0;
    for (int64_t i = 0; i < f->count; i += LANES) {
        const vector weights = weights_at(f, i, temperature);
        total += sum_of_lanes(only(weights >= least, counting ? splat(1) : weights));
    }
    return total;
}

/* The greatest bound from which that total reaches `wanted`. Weights order as their bits do. */
static float bound_for(const field *f, float temperature, double wanted, bool counting)
{
    uint32_t bits = 0;
    for (uint32_t bit = 1u << 29; bit > 0; bit /= 2)
        if (total_from(f, temperature, bt_bits_float(bits | bit), counting) >= wanted)
            bits |= bit;
    return bt_bits_float(bits);
}

static int32_t race(const field *f, const bt_sample_options *how)
{
    const float temperature = how->temperature;
    float least = how->top_k > 0 ? bound_for(f, temperature, how->top_k, true) : 0;
    if (how->top_p < 1) {
        const double wanted = how->top_p * total_from(f, temperature, least, false);
        least = fmaxf(least, bound_for(f, temperature, wanted, false));
    }
    least = fminf(least, 1);
    int32_t winner = 0;
    float best = 0;
    for (int64_t i = 0; i < f->count; i += LANES) {
        const vector weights = weights_at(f, i, temperature);
        for (int lane = 0; lane < LANES; lane++) {
            const float u = bt_race_uniform(how->key, i + lane);
            if (weights[lane] < least || weights[lane] <= best * u) /* the time is above u */
                continue;
            const float speed = weights[lane] / -log1pf(-u);
            if (speed > best)
                best = speed, winner = (int32_t)(i + lane);
        }
    }
    return winner;
}

static void choose_token(field f, const bt_sample_options *how, bt_sample_result *choice)
{
    choice->chosen.token = how->given;
    if (how->given >= 0 && !how->scored)
        return;
    int32_t token = likeliest(&f, -1);
    f.greatest = logit_of(&f, token);
    if (how->given < 0)
        choice->chosen.token = how->temperature > 0 ? race(&f, how) : token;
    if (!how->scored)
        return;
    const float logsumexp = (float)log(total_from(&f, 1, 0, false));
    choice->chosen.log_probability = logit_of(&f, choice->chosen.token) - f.greatest - logsumexp;
    for (int i = 0; i < how->alternatives; i++) {
        token = i > 0 ? likeliest(&f, token) : token;
        choice->alternatives[i] =
            (bt_scored_token){token, logit_of(&f, token) - f.greatest - logsumexp};
    }
}

bt_fault ISA(sample)(const bt_sample_args *args, const bt_launch *launch)
{
#pragma omp parallel for num_threads(threads_for(launch, (args->rows - 1) * args->count))
    for (int64_t row = 0; row < args->rows; row++) {
        const field f = {reals_at(args->logits, args->type, row * args->stride), args->count, 0};
        choose_token(f, &args->options[row], &args->choices[row]);
    }
    return NULL;
}
