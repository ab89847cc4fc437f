/* The KL divergence between rows of a teacher's and a student's logits. */
#include <float.h>

#include "kernels/cpu/functions.h"

typedef struct {
    reals numbers;
    float cap, scale;
    int64_t classes;
} logit_row;

static logit_row row_of(const bt_kl_divergence_args *args, bool of_teacher, int64_t index)
{
    void *logits = of_teacher ? (void *)args->teacher_logits : args->logits;
    return (logit_row){reals_at(logits, args->type, index * args->stride),
                       of_teacher ? args->teacher_soft_cap : args->soft_cap, args->scale,
                       args->classes};
}

static vector scaled(const logit_row *row, int64_t at)
{
    return soft_capped(load(row->numbers, at, row->classes), row->cap) * row->scale;
}

static float largest_of(const logit_row *row)
{
    vector greatest = splat(-INFINITY);
    for (int64_t i = 0; i < row->classes; i += LANES)
        greatest = maximum(
            choose(lanes_before(i, row->classes), load(row->numbers, i, row->classes), greatest),
            greatest);
    return soft_capped(splat(maximum_of_lanes(greatest)), row->cap)[0] * row->scale;
}

static void summarise_row(const bt_kl_divergence_args *args, int64_t index)
{
    if (args->classes == 0) {
        args->gap[index] = 0;
        args->logsumexp[index] = args->teacher_logsumexp[index] = -FLT_MAX;
        return;
    }
    const logit_row student = row_of(args, false, index), teacher = row_of(args, true, index);
    const float shift = largest_of(&student), teacher_shift = largest_of(&teacher);
    vector sums = {0}, teacher_sums = {0}, gaps = {0};
    for (int64_t i = 0; i < args->classes; i += LANES) {
        const vector z = scaled(&student, i), t = scaled(&teacher, i);
        const vector weights = only(lanes_before(i, args->classes), exponential(t - teacher_shift));
        sums += only(lanes_before(i, args->classes), exponential(z - shift));
        teacher_sums += weights;
        gaps += weights * (t - z);
    }
    args->logsumexp[index] = shift + logf(sum_of_lanes(sums));
    args->teacher_logsumexp[index] = teacher_shift + logf(sum_of_lanes(teacher_sums));
    args->gap[index] = sum_of_lanes(gaps) / sum_of_lanes(teacher_sums);
}

bt_fault ISA(kl_divergence)(const bt_kl_divergence_args *args, const bt_launch *launch)
{
#pragma omp parallel for num_threads(threads_for(launch, args->rows * args->classes))
    for (int64_t row = 0; row < args->rows; row++)
        summarise_row(args, row);
    return NULL;
}

static void differentiate_row(const bt_kl_divergence_backward_args *args, int64_t index)
{
    const bt_kl_divergence_args *f = &args->forward;
    const logit_row student = row_of(f, false, index), teacher = row_of(f, true, index);
    const float inverse_cap = f->soft_cap > 0 ? 1 / (f->soft_cap * f->scale) : 0;
    for (int64_t i = 0; i < f->stride; i += LANES) {
        vector d_logit = {0};
        if (i < f->classes) {
            const vector z = scaled(&student, i), tanh = z * inverse_cap;
            const vector d_z =
                exponential(z - f->logsumexp[index]) * args->d_logsumexp[index] -
                exponential(scaled(&teacher, i) - f->teacher_logsumexp[index]) * args->d_gap[index];
            d_logit = only(lanes_before(i, f->classes), d_z * (1 - tanh * tanh) * f->scale);
        }
        store(student.numbers, i, f->stride, d_logit);
    }
}

bt_fault ISA(kl_divergence_backward)(const bt_kl_divergence_backward_args *args,
                                     const bt_launch *launch)
{
    const bt_kl_divergence_args *forward = &args->forward;
#pragma omp parallel for num_threads(threads_for(launch, forward->rows * forward->stride))
    for (int64_t row = 0; row < forward->rows; row++)
        differentiate_row(args, row);
    return NULL;
}
