#include "spec/budget.h"

#include <inttypes.h>
#include <math.h>

#include "base/array.h"

/* A product such as 0.07 * 100 lies just above the whole number that it stands for. */
static double round_up(double x)
{
    return ceil(x * (1 - 1e-14));
}

int64_t bt_span_steps(bt_spec_span span, int64_t run_steps)
{
    return span.percent ? (int64_t)round_up(span.percent / 100 * (double)run_steps) : span.steps;
}

const char *bt_budget_key(const bt_spec_train *train)
{
    return train->tokens ? "train.tokens" : train->epochs ? "train.epochs" : "train.steps";
}

typedef struct {
    double step, tokens, step_tokens;
} cursor;

static double step_that_reaches(const cursor *at, double tokens)
{
    return at->step + fmax(ceil((round_up(tokens) - at->tokens) / at->step_tokens), 0);
}

/* `tokens` is 0 for a budget in steps. Returns the number of the first phase that would begin
 * before the one above it, or 0. */
static size_t place_phases(bt_spec *spec, double tokens, bt_budget_origin origin, double *steps)
{
    bt_spec_train *train = &spec->train;
    const double sequence = (double)origin.sample_tokens;
    cursor at = {(double)origin.step, (double)origin.tokens, (double)train->first_batch * sequence};
    size_t misplaced = 0;
    double latest = at.step;
    for (size_t i = 0; i < train->phases.count; i++) {
        bt_spec_phase *phase = &train->phases.items[i];
        double start = phase->at >= 1 ? phase->at
                       : tokens       ? step_that_reaches(&at, phase->at * tokens)
                                      : round_up(phase->at * (double)train->steps);
        if (start < latest && !misplaced)
            misplaced = i + 1;
        latest = start = fmin(fmax(start, latest), BT_SPEC_STEPS_MAX);
        phase->start = (int64_t)start;
        if (tokens && start >= step_that_reaches(&at, tokens))
            continue;
        at.tokens += (start - at.step) * at.step_tokens;
        at.step = start;
        if (phase->batch)
            at.step_tokens = (double)phase->batch * sequence;
    }
    *steps = tokens ? step_that_reaches(&at, tokens) : (double)train->steps;
    return misplaced;
}

bt_status bt_budget_settle(bt_spec *spec, int64_t epoch_samples, bt_budget_origin origin,
                           bt_error *err)
{
    bt_spec_train *train = &spec->train;
    origin.sample_tokens = origin.sample_tokens ? origin.sample_tokens : spec->data.sequence;
    double steps, tokens = train->epochs ? round_up(train->epochs * (double)epoch_samples) *
                                               (double)origin.sample_tokens
                                         : (double)train->tokens;
    size_t misplaced = place_phases(
        spec, tokens, (bt_budget_origin){.sample_tokens = origin.sample_tokens}, &steps);
    if (misplaced)
        return BT_FAIL(err, BT_BAD_INPUT,
                       "train.phases: phase %zu would begin before phase %zu, which begins after "
                       "step %" PRId64 "; list them in order",
                       misplaced, misplaced - 1, train->phases.items[misplaced - 2].start);
    place_phases(spec, tokens, origin, &steps);
    if (steps > BT_SPEC_STEPS_MAX)
        return BT_FAIL(err, BT_BAD_INPUT,
                       "%s comes to %.3g steps, and a run takes at most %.0g; lower it, or raise "
                       "train.batch",
                       bt_budget_key(train), steps, BT_SPEC_STEPS_MAX);
    train->steps = (int64_t)steps;
    train->budget_steps = tokens ? train->steps : 0;
    return BT_OK;
}

bt_current_phase bt_phase_after(const bt_spec_train *train, int64_t done)
{
    bt_current_phase now = {train->first_batch, NULL, INT64_MAX};
    for (size_t i = 0; i < train->phases.count && now.end == INT64_MAX; i++) {
        const bt_spec_phase *phase = &train->phases.items[i];
        if (phase->start > done) {
            now.end = phase->start;
            continue;
        }
        now.batch = phase->batch ? phase->batch : now.batch;
        now.weights = phase->weights ? phase->weights : now.weights;
    }
    return now;
}

double bt_samples_after(const bt_spec_train *train, int64_t done)
{
    double samples = 0;
    while (done < train->steps) {
        bt_current_phase phase = bt_phase_after(train, done);
        int64_t end = BT_MIN(phase.end, train->steps);
        samples += (double)(end - done) * (double)phase.batch;
        done = end;
    }
    return samples;
}

int64_t bt_smallest_batch(const bt_spec_train *train)
{
    int64_t smallest = train->first_batch;
    for (size_t i = 0; i < train->phases.count; i++)
        if (train->phases.items[i].batch)
            smallest = BT_MIN(smallest, train->phases.items[i].batch);
    return smallest;
}

int64_t bt_largest_batch(const bt_spec_train *train)
{
    int64_t largest = train->first_batch;
    for (size_t i = 0; i < train->phases.count; i++)
        largest = BT_MAX(largest, train->phases.items[i].batch);
    return largest;
}
