#include "kernels/cpu/functions.h"

enum { RUN = 2048 };

bt_fault ISA(clip)(const bt_clip_args *args, const bt_launch *launch)
{
    (void)launch;
    const float norm = sqrtf(*args->sum_of_squares), ratio = args->limit / (norm + 1e-6f);
    *args->norm = norm;
    *args->factor = args->limit > 0 && ratio < 1 ? ratio : 1;
    return NULL;
}

INLINE vector rounded_by(vector x, words noise)
{
    const integers finite = ((words)x & 0x7f800000) != 0x7f800000;
    return choose(finite, (vector)(((words)x + noise) & 0xffff0000), x);
}

/* `master_run` has the master weights from `first` on. */
static void update(const bt_adamw_args *args, float *master_run, int64_t first, int64_t end)
{
    const float rate = args->rates[0], scale = *args->gradient_scale, epsilon = args->epsilon;
    const float step = rate / args->rates[1], square_correction = 1 / args->rates[2];
    const float mean_pull = (float)(1 - args->beta1), square_pull = (float)(1 - args->beta2);
    const float kept = 1 - rate * args->decay;
    const reals masters = floats(master_run), gradients = floats(args->gradient);
    const reals exp_avgs = reals_at(args->exp_avg, args->state_type, 0);
    const reals exp_avg_sqs = reals_at(args->exp_avg_sq, args->state_type, 0);
    const bool narrow = args->state_type == BT_REAL_BF16;
    const uint64_t key = narrow ? bt_random_key(args->key, *args->step) : 0;
    const reals compute_copy =
        reals_at(args->remainder ? NULL : args->compute_copy, BT_REAL_BF16, 0);
    for (int64_t i = first; i < end; i += LANES) {
        const vector g = load(gradients, i, end) * scale;
        vector exp_avg = load(exp_avgs, i, end), exp_avg_sq = load(exp_avg_sqs, i, end);
        exp_avg += mean_pull * (g - exp_avg);
        exp_avg_sq += square_pull * (g * g - exp_avg_sq);
        const vector master =
            load(masters, i - first, end - first) * kept -
            step * exp_avg / (square_root(exp_avg_sq * square_correction) + epsilon);
        if (narrow) {
            const words noise =
                random_bits((words){0} + (uint32_t)key, (words){0} + (uint32_t)(key >> 32),
                            (words)lane_numbers() + (uint32_t)(args->first + i));
            exp_avg = rounded_by(exp_avg, noise & 0xffff);
            exp_avg_sq = rounded_by(exp_avg_sq, noise >> 16);
        }
        if (!args->keeps_gradient)
            store(gradients, i, end, splat(0));
        store(exp_avgs, i, end, exp_avg);
        store(exp_avg_sqs, i, end, exp_avg_sq);
        store(masters, i - first, end - first, master);
        if (compute_copy.data)
            store(compute_copy, i, end, master);
    }
}

static void update_split(const bt_adamw_args *args, int64_t first, int64_t end)
{
    const bt_launch one_thread = {.workers = 1};
    float master[RUN];
    const bt_split_master_args run = {end - first, master, (uint16_t *)args->compute_copy + first,
                                      args->remainder + first / BT_REMAINDER_BLOCK};
    ISA(join_master)(&run, &one_thread);
    update(args, master, first, end);
    ISA(split_master)(&run, &one_thread);
}

bt_fault ISA(adamw)(const bt_adamw_args *args, const bt_launch *launch)
{
#pragma omp parallel for num_threads(threads_for(launch, args->count))
    for (int64_t first = 0; first < args->count; first += RUN) {
        const int64_t end = lesser(first + RUN, args->count);
        if (args->remainder)
            update_split(args, first, end);
        else
            update(args, args->master + first, first, end);
    }
    return NULL;
}

bt_fault ISA(newton_schulz)(const bt_newton_schulz_args *args, const bt_launch *launch)
{
    return bt_newton_schulz_by_gemms(args, launch, BT_TARGET_CPU, ISA(gemm), ISA(scale));
}
