/* Scaling, random filling and dropout. */
#include "kernels/cpu/functions.h"

bt_fault ISA(scale)(const bt_scale_args *args, const bt_launch *launch)
{
    const int64_t count = args->count;
    const float factor = args->factor * (args->scale ? *args->scale : 1);
    const reals x = reals_at(args->x, args->x_type, 0), y = reals_at(args->y, args->y_type, 0);
    const reals addend = reals_at(args->addend, args->y_type, 0);
#pragma omp parallel for num_threads(threads_for(launch, count)) firstprivate(x, y, addend)
    for (int64_t i = 0; i < count; i += LANES)
        store(y, i, count, plus(load(x, i, count) * factor, addend, i, count));
    return NULL;
}

INLINE vector normal_samples(uint64_t key, int64_t first)
{
    int32_t radii[LANES], angles[LANES];
    for (int lane = 0; lane < LANES; lane++) {
        const uint64_t bits = bt_random_key(key, first + lane);
        radii[lane] = (int32_t)(bits >> 40) + 1;
        angles[lane] = (int32_t)(bits & 0xffffff);
    }
    integers u, v;
    memcpy(&u, radii, sizeof u);
    memcpy(&v, angles, sizeof v);
    return square_root(-2 * logarithm(__builtin_convertvector(u, vector) * 0x1p-24f)) *
           rotation_by(__builtin_convertvector(v, vector) * 0x1p-24f).cosine;
}

bt_fault ISA(fill)(const bt_fill_args *args, const bt_launch *launch)
{
    const reals y = reals_at(args->y, args->type, 0);
#pragma omp parallel for num_threads(threads_for(launch, args->count))
    for (int64_t i = 0; i < args->count; i += LANES) {
        vector x = splat(args->mean);
        if (args->std != 0)
            x += args->std * normal_samples(args->key, args->first + i);
        store(y, i, args->count, x);
    }
    return NULL;
}

static void drop_line(const bt_dropout_args *args, int64_t line)
{
    const int64_t width = args->width;
    const float rate = args->mask.rate;
    const uint64_t key =
        rate > 0 ? bt_dropout_line_key(&args->mask, line / args->lines, line % args->lines) : 0;
    const words low = (words){0} + (uint32_t)key, high = (words){0} + (uint32_t)(key >> 32);
    const reals x = reals_at(args->x, args->type, line * width);
    const reals y = reals_at(args->y, args->type, line * width);
    const reals addend = reals_at(args->addend, args->type, line * width);
    for (int64_t i = 0; i < width; i += LANES) {
        const vector kept = dropout_factors(rate, low, high, (words)lane_numbers() + (uint32_t)i);
        store(y, i, width, plus(load(x, i, width) * kept, addend, i, width));
    }
}

bt_fault ISA(dropout)(const bt_dropout_args *args, const bt_launch *launch)
{
    const int64_t lines = args->batch * args->lines;
#pragma omp parallel for num_threads(threads_for(launch, lines * args->width))
    for (int64_t line = 0; line < lines; line++)
        drop_line(args, line);
    return NULL;
}

bt_fault ISA(copy)(const bt_copy_args *args, const bt_launch *launch)
{
    (void)launch;
    for (size_t row = 0; row < args->rows; row++)
        memcpy((char *)args->to + row * args->to_stride,
               (const char *)args->from + row * args->from_stride, args->row_bytes);
    return NULL;
}
