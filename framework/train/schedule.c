#include "train/schedule.h"

#include <math.h>

#include "base/array.h"
#include "spec/budget.h"

double bt_learning_rate(const bt_spec *spec, int64_t step)
{
    const bt_spec_optimizer *optimizer = &spec->optimizer;
    int64_t steps = spec->train.steps, warmup = bt_span_steps(optimizer->warmup, steps);
    int64_t steady_until = warmup;
    if (step <= warmup)
        return optimizer->lr * (double)step / (double)warmup;
    if (optimizer->schedule == BT_SPEC_SCHEDULE_WSD)
        steady_until = BT_MAX(steady_until, steps - bt_span_steps(optimizer->decay_steps, steps));
    if (optimizer->schedule == BT_SPEC_SCHEDULE_CONSTANT || step <= steady_until)
        return optimizer->lr;

    /* Measured at the step's start, so that the last step's rate is above 0 when min_lr is 0. */
    double progress = (double)(step - 1 - steady_until) / (double)(steps - steady_until);
    bool cosine = optimizer->schedule == BT_SPEC_SCHEDULE_COSINE;
    double height = cosine ? (1 + cos(M_PI * progress)) / 2 : 1 - progress;
    return optimizer->min_lr + height * (optimizer->lr - optimizer->min_lr);
}
