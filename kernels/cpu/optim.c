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

static void update(const bt_adamw_args *args, int64_t first, int64_t end)
{
    const float rate = args->rates[0], scale = *args->gradient_scale, epsilon = args->epsilon;
    const float step = rate / args->rates[1], square_gain = 1 / args->rates[2];
    const float mean_pull = (float)(1 - args->beta1), square_pull = (float)(1 - args->beta2);
    const float kept = 1 - rate * args->decay;
    const reals masters = floats(args->master), gradients = floats(args->gradient);
    const reals means = floats(args->mean), squares = floats(args->square);
    const reals working = reals_at(args->working, BT_REAL_BF16, 0);
    for (int64_t i = first; i < end; i += LANES) {
        const vector g = load(gradients, i, end) * scale;
        vector mean = load(means, i, end), square = load(squares, i, end);
        mean += mean_pull * (g - mean);
        square += square_pull * (g * g - square);
        const vector master = load(masters, i, end) * kept -
                              step * mean / (square_root(square * square_gain) + epsilon);
        store(gradients, i, end, splat(0));
        store(means, i, end, mean);
        store(squares, i, end, square);
        store(masters, i, end, master);
        if (working.data)
            store(working, i, end, master);
    }
}

bt_fault ISA(adamw)(const bt_adamw_args *args, const bt_launch *launch)
{
#pragma omp parallel for num_threads(threads_for(launch, args->count))
    for (int64_t first = 0; first < args->count; first += RUN)
        update(args, first, lesser(first + RUN, args->count));
    return NULL;
}
