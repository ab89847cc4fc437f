/* A run's length and its phases, in steps. */
#ifndef BT_SPEC_BUDGET_H
#define BT_SPEC_BUDGET_H

#include "spec/spec.h"

/* A point that the run has reached, from which the rest of its budget is counted. */
typedef struct {
    int64_t step, tokens;
    int64_t sample_tokens; /* 0 for data.sequence; a pair has two sequences, and a prompt a group */
} bt_budget_origin;

/* Settles train.steps and each phase's `start`. Only a budget in epochs needs `epoch_samples`. */
bt_status bt_budget_settle(bt_spec *spec, int64_t epoch_samples, bt_budget_origin origin,
                           bt_error *err);

/* The key that gives the run's length. */
const char *bt_budget_key(const bt_spec_train *train);

/* The batch and the mixture weights of the step after `done` steps, and the next step count at
 * which a phase begins, or INT64_MAX. */
typedef struct {
    int64_t batch;
    const double *weights; /* the spec's, or NULL for those of data.train */
    int64_t end;
} bt_current_phase;

bt_current_phase bt_phase_after(const bt_spec_train *train, int64_t done);

/* The samples that the steps after `done` will read. */
double bt_samples_after(const bt_spec_train *train, int64_t done);

int64_t bt_smallest_batch(const bt_spec_train *train);
int64_t bt_largest_batch(const bt_spec_train *train);

int64_t bt_span_steps(bt_spec_span span, int64_t run_steps);

#endif
