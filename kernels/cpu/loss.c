#include "kernels/cpu/functions.h"

enum { RUN = 512 };

INLINE vector load_logits(reals row, int64_t index, int64_t classes)
{
    const vector x = load(row, index, classes);
    return index + LANES <= classes ? x : choose(lanes_before(index, classes), x, splat(-INFINITY));
}

static float largest_logit(reals row, int64_t classes)
{
    vector largest = splat(-INFINITY);
    for (int64_t i = 0; i < classes; i += LANES)
        largest = maximum(load_logits(row, i, classes), largest);
    return maximum_of_lanes(largest);
}

/* The sum of exp(logit - largest). With `keep`, the terms replace the logits. */
static double sum_exponentials(reals row, int64_t classes, float largest, bool keep)
{
    double total = 0;
    for (int64_t first = 0; first < classes; first += RUN) {
        vector sums = {0};
        for (int64_t i = first; i < lesser(first + RUN, classes); i += LANES) {
            const vector term = exponential(load_logits(row, i, classes) - largest);
            sums += term;
            if (keep)
                store(row, i, classes, term);
        }
        total += sum_of_lanes(sums);
    }
    return total;
}

static float row_loss(const bt_cross_entropy_args *args, reals row, int64_t target)
{
    const int64_t classes = args->classes;
    const bool keep = args->gradient && args->type == BT_REAL_F32; /* bf16 would round twice */
    const float largest = largest_logit(row, classes);
    const float below = load(row, target, target + 1)[0] - largest;
    const double total = sum_exponentials(row, classes, largest, keep);
    if (args->gradient) {
        const float factor = (float)(*args->scale / total);
        for (int64_t i = 0; i < classes; i += LANES) {
            const vector x = load(row, i, classes);
            store(row, i, classes, (keep ? x : exponential(x - largest)) * factor);
        }
        store(row, target, target + 1,
              splat((float)(*args->scale * (exp((double)below) / total - 1))));
    }
    return (float)(log(total) - below);
}

bt_fault ISA(cross_entropy)(const bt_cross_entropy_args *args, const bt_launch *launch)
{
#pragma omp parallel for num_threads(threads_for(launch, args->rows * args->classes))
    for (int64_t i = 0; i < args->rows; i++) {
        const reals row = reals_at(args->logits, args->type, i * args->stride);
        const int32_t target = bt_class_or_none(args->targets[i], args->classes);
        args->losses[i] = target < 0 ? 0 : row_loss(args, row, target);
        if (target < 0 && args->gradient)
            memset(row.data, 0, args->classes * bt_real_bytes(args->type));
    }
    return NULL;
}

bt_fault ISA(logsumexp)(const bt_logsumexp_args *args, const bt_launch *launch)
{
#pragma omp parallel for num_threads(threads_for(launch, args->rows * args->classes))
    for (int64_t i = 0; i < args->rows; i++) {
        const reals row = reals_at(args->logits, args->type, i * args->stride);
        const float largest = largest_logit(row, args->classes);
        args->logsumexp[i] =
            largest + (float)log(sum_exponentials(row, args->classes, largest, false));
    }
    return NULL;
}

static float split_row_loss(const bt_split_cross_entropy_args *args, int64_t index)
{
    const bt_cross_entropy_args *part = &args->part;
    const reals row = reals_at(part->logits, part->type, index * part->stride);
    const int64_t target = bt_vocabulary_row(part->targets[index], args->first, part->classes);
    const bool held = target < part->classes;
    const float logsumexp = bt_joint_logsumexp(args, index);
    const float loss = held ? logsumexp - load(row, target, target + 1)[0] : 0;
    const float scale = part->targets[index] < 0 ? 0 : *part->scale;
    for (int64_t i = 0; part->gradient && i < part->classes; i += LANES)
        store(row, i, part->classes, exponential(load(row, i, part->classes) - logsumexp) * scale);
    if (part->gradient && held)
        store(row, target, target + 1, splat(scale * expm1f(-loss)));
    return loss;
}

bt_fault ISA(split_cross_entropy)(const bt_split_cross_entropy_args *args, const bt_launch *launch)
{
#pragma omp parallel for num_threads(threads_for(launch, args->part.rows * args->part.classes))
    for (int64_t i = 0; i < args->part.rows; i++)
        args->part.losses[i] = split_row_loss(args, i);
    return NULL;
}
