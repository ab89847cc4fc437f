#include "kernels/cpu/functions.h"

static void finish_row(const bt_class_loss_args *args, int64_t row)
{
    const int64_t classes = args->classes, target = args->targets[row];
    const reals logits = reals_at(args->logits, args->type, row * classes);
    vector largest = splat(-INFINITY), sums = splat(0);
    for (int64_t i = 0; i < classes; i += LANES)
        largest =
            choose(lanes_before(i, classes), maximum(largest, load(logits, i, classes)), largest);
    const float top = maximum_of_lanes(largest), weight = bt_class_weight(args, (int32_t)target);
    for (int64_t i = 0; i < classes; i += LANES)
        sums += only(lanes_before(i, classes), exponential(load(logits, i, classes) - top));
    const float sum = sum_of_lanes(sums);
    if (!args->d_losses) {
        args->losses[row] =
            weight == 0 ? 0 : weight * (top - load(logits, target, target + 1)[0] + logf(sum));
        return;
    }
    const float factor = weight * args->d_losses[row];
    for (int64_t i = 0; i < classes; i += LANES) {
        vector shares = exponential(load(logits, i, classes) - top) / sum;
        vector wanted = only(lane_numbers() + (int32_t)i == (int32_t)target, splat(1));
        store(reals_at(args->d_logits, args->type, row * classes), i, classes,
              factor * (shares - wanted));
    }
}

bt_fault ISA(class_loss)(const bt_class_loss_args *args, const bt_launch *launch)
{
#pragma omp parallel for num_threads(threads_for(launch, args->rows * args->classes))
    for (int64_t row = 0; row < args->rows; row++)
        finish_row(args, row);
    return NULL;
}
