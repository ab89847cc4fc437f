#include "kernels/cpu/functions.h"

static vector element(const bt_batch_norm_args *args, const void *array, int64_t row, int64_t i)
{
    return load(reals_at(array, args->type, row * args->channels), i, args->channels);
}

static reals sums_of(const bt_batch_norm_args *args, const bt_launch *launch, int64_t slice,
                     int sum)
{
    return floats((float *)launch->workspace + (slice * BT_BATCH_SUMS + sum) * args->channels);
}

static int64_t slice_start(const bt_batch_norm_args *args, int64_t slice)
{
    return lesser(slice * bt_batch_norm_slice_rows(args), args->rows);
}

static void sum_slices(const bt_batch_norm_args *args, const void *gradient,
                       const bt_launch *launch)
{
#pragma omp parallel for num_threads(threads_for(launch, args->rows * args->channels))
    for (int64_t slice = 0; slice < bt_batch_norm_slices(args); slice++) {
        const int64_t end = slice_start(args, slice + 1);
        for (int64_t i = 0; i < args->channels; i += LANES) {
            vector sums[BT_BATCH_SUMS] = {0}, origin = element(args, args->x, 0, i);
            for (int64_t row = slice_start(args, slice); row < end; row++) {
                vector x = element(args, args->x, row, i) - origin;
                vector dy = gradient ? element(args, gradient, row, i) : splat(0);
                sums[BT_BATCH_X] += x;
                sums[BT_BATCH_X_X] += x * x;
                sums[BT_BATCH_DY] += dy;
                sums[BT_BATCH_DY_X] += dy * x;
            }
            for (int sum = 0; sum < BT_BATCH_SUMS; sum++)
                store(sums_of(args, launch, slice, sum), i, args->channels, sums[sum]);
        }
    }
}

typedef struct {
    vector mean, variance, scale, d_weight, d_bias;
} totals;

static totals totals_of(const bt_batch_norm_args *args, const bt_launch *launch, int64_t i)
{
    vector sums[BT_BATCH_SUMS] = {0};
    for (int64_t slice = 0, slices = bt_batch_norm_slices(args); slice < slices; slice++)
        for (int sum = 0; sum < BT_BATCH_SUMS; sum++)
            sums[sum] += load(sums_of(args, launch, slice, sum), i, args->channels);
    const vector offset = sums[BT_BATCH_X] / (float)args->rows;
    totals t = {.mean = element(args, args->x, 0, i) + offset, .d_bias = sums[BT_BATCH_DY]};
    t.variance = maximum(sums[BT_BATCH_X_X] / (float)args->rows - offset * offset, splat(0));
    t.scale = 1 / square_root(t.variance + args->epsilon);
    t.d_weight = (sums[BT_BATCH_DY_X] - offset * t.d_bias) * t.scale;
    return t;
}

bt_fault ISA(batch_norm)(const bt_batch_norm_args *args, const bt_launch *launch)
{
    const int64_t channels = args->channels;
    sum_slices(args, NULL, launch);
#pragma omp parallel for num_threads(threads_for(launch, args->rows *channels))
    for (int64_t i = 0; i < channels; i += LANES) {
        const totals t = totals_of(args, launch, i);
        const vector factor = t.scale * load(floats(args->weight), i, channels);
        const vector bias = load(floats(args->bias), i, channels);
        for (int64_t row = 0; row < args->rows; row++)
            store(reals_at(args->y, args->type, row * channels), i, channels,
                  (element(args, args->x, row, i) - t.mean) * factor + bias);
    }
    return NULL;
}

bt_fault ISA(batch_norm_backward)(const bt_batch_norm_backward_args *args, const bt_launch *launch)
{
    const bt_batch_norm_args *forward = &args->forward;
    const int64_t channels = forward->channels, rows = forward->rows;
    sum_slices(forward, args->dy, launch);
#pragma omp parallel for num_threads(threads_for(launch, rows *channels))
    for (int64_t i = 0; i < channels; i += LANES) {
        const totals t = totals_of(forward, launch, i);
        const vector factor = t.scale * load(floats(forward->weight), i, channels);
        const vector level = t.d_bias / (float)rows, slope = t.d_weight * t.scale / (float)rows;
        for (int64_t row = 0; row < rows; row++) {
            vector x = element(forward, forward->x, row, i) - t.mean;
            store(reals_at(args->dx, forward->type, row * channels), i, channels,
                  factor * (element(forward, args->dy, row, i) - level - x * slope));
        }
        store(floats(args->d_weight), i, channels, t.d_weight);
        store(floats(args->d_bias), i, channels, t.d_bias);
        if (args->mean)
            store(floats(args->mean), i, channels, t.mean);
        if (args->variance)
            store(floats(args->variance), i, channels,
                  t.variance * ((float)rows / (float)greater(rows - 1, 1)));
    }
    return NULL;
}
