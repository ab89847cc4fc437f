/* Per-token log-probabilities: each row's logsumexp and target logit, under a soft cap. */
#include "kernels/cpu/functions.h"

static int64_t used_rows(const bt_log_probs_args *args)
{
    return args->used_rows ? *args->used_rows : args->rows;
}

static void summarise_row(const bt_log_probs_args *args, int64_t index)
{
    const int64_t classes = args->classes;
    const int64_t target = bt_vocabulary_row(args->targets[index], args->first, classes);
    const reals row = reals_at(args->logits, args->type, index * args->stride);
    vector greatest = splat(-INFINITY), sums = {0};
    for (int64_t i = 0; i < classes; i += LANES)
        greatest =
            maximum(choose(lanes_before(i, classes), load(row, i, classes), greatest), greatest);
    const float shift = soft_capped(splat(maximum_of_lanes(greatest)), args->soft_cap)[0];
    for (int64_t i = 0; i < classes; i += LANES)
        sums += only(lanes_before(i, classes),
                     exponential(soft_capped(load(row, i, classes), args->soft_cap) - shift));
    args->logsumexp[index] = shift + logf(sum_of_lanes(sums));
    args->target_logits[index] = soft_capped(load(row, target, classes), args->soft_cap)[0];
}

bt_fault ISA(log_probs)(const bt_log_probs_args *args, const bt_launch *launch)
{
#pragma omp parallel for num_threads(threads_for(launch, args->rows * args->classes))
    for (int64_t row = 0; row < used_rows(args); row++)
        summarise_row(args, row);
    return NULL;
}

static void differentiate_row(const bt_log_probs_backward_args *args, int64_t index)
{
    const bt_log_probs_args *f = &args->forward;
    const int64_t target = bt_vocabulary_row(f->targets[index], f->first, f->classes);
    const reals row = reals_at(f->logits, f->type, index * f->stride);
    const reals d_row = reals_at(args->d_logits, f->type, index * f->stride);
    const float d_logsumexp = args->d_logsumexp ? args->d_logsumexp[index] : 0;
    const float d_target = args->d_target_logits ? args->d_target_logits[index] : 0;
    const float cap = f->soft_cap, logsumexp = f->logsumexp[index];
    for (int64_t i = 0; i < f->classes; i += LANES) {
        const vector z = soft_capped(load(row, i, f->classes), cap);
        const vector d_z = exponential(z - logsumexp) * d_logsumexp +
                           only(lane_numbers() == (int32_t)(target - i), splat(d_target));
        store(d_row, i, f->classes, cap > 0 ? d_z * (1 - z * z / (cap * cap)) : d_z);
    }
}

bt_fault ISA(log_probs_backward)(const bt_log_probs_backward_args *args, const bt_launch *launch)
{
    const bt_log_probs_args *forward = &args->forward;
#pragma omp parallel for num_threads(threads_for(launch, forward->rows * forward->classes))
    for (int64_t row = 0; row < used_rows(forward); row++)
        differentiate_row(args, row);
    return NULL;
}
