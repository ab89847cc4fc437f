/* LayerNorm and RMSNorm. */
#include "kernels/cpu/fp8.h"
#include "kernels/cpu/functions.h"

static void normalise_row(const bt_norm_args *args, int64_t row)
{
    const int64_t width = args->width;
    const reals x = reals_at(args->x, args->type, row * width);
    const reals y = reals_at(args->y, args->type, row * width);
    const reals addend = reals_at(args->addend, args->type, row * width);
    const reals weight = floats(args->weight), bias = floats(args->bias);

    vector sums = {0}, squares = {0};
    for (int64_t i = 0; args->centred && i < width; i += LANES)
        sums += load(x, i, width);
    const float mean = sum_of_lanes(sums) / width;
    for (int64_t i = 0; i < width; i += LANES) {
        const vector centred = only(lanes_before(i, width), load(x, i, width) - mean);
        squares += centred * centred;
    }
    const float scale = 1 / sqrtf(sum_of_lanes(squares) / width + args->epsilon);
    for (int64_t i = 0; i < width; i += LANES) {
        const vector normal = (load(x, i, width) - mean) * scale;
        const vector residual = plus(splat(0), addend, i, width); /* y may take its place */
        store(y, i, width,
              plus(normal * (load(weight, i, width) + args->weight_offset), bias, i, width));
        if (addend.data)
            store(y, i, width, load(y, i, width) + residual);
    }
    args->moments[2 * row] = mean;
    args->moments[2 * row + 1] = scale;
}

bt_fault ISA(norm)(const bt_norm_args *args, const bt_launch *launch)
{
#pragma omp parallel for num_threads(threads_for(launch, args->rows * args->width))
    for (int64_t row = 0; row < args->rows; row++)
        normalise_row(args, row);
    return NULL;
}

/* Writes the row's dx, and adds its terms to two padded rows of sums. */
static void differentiate_row(const bt_norm_backward_args *args, int64_t row, float *d_weight,
                              float *d_bias)
{
    const int64_t width = args->width;
    const reals x = reals_at(args->x, args->type, row * width);
    const reals dy = reals_at(args->dy, args->type, row * width);
    const reals dx = reals_at(args->dx, args->type, row * width);
    const reals addend = reals_at(args->dx_addend, args->type, row * width);
    const reals weight = floats(args->weight);
    const float mean = args->moments[2 * row], scale = args->moments[2 * row + 1];

    vector sums = {0}, products = {0};
    for (int64_t i = 0; i < width; i += LANES) {
        const vector incoming = load(dy, i, width), normal = (load(x, i, width) - mean) * scale;
        const vector d_normal = incoming * (load(weight, i, width) + args->weight_offset);
        sums += d_normal;
        products += d_normal * normal;
        put(d_weight + i, get(d_weight + i) + incoming * normal);
        put(d_bias + i, get(d_bias + i) + incoming);
    }
    const float shift = args->centred ? sum_of_lanes(sums) / width : 0;
    const float slope = sum_of_lanes(products) / width;
    for (int64_t i = 0; i < width; i += LANES) {
        const vector normal = (load(x, i, width) - mean) * scale;
        const vector d_normal = load(dy, i, width) * (load(weight, i, width) + args->weight_offset);
        store(dx, i, width, plus((d_normal - shift - normal * slope) * scale, addend, i, width));
    }
}

enum { MAX_BANDS = 64, MIN_BAND_ROWS = 16 };

/* The rows are cut into bands by the sizes alone, and each band makes sums of its own. */
bt_fault ISA(norm_backward)(const bt_norm_backward_args *args, const bt_launch *launch)
{
    const int64_t padded = bt_round_up(args->width, 16), rows = args->rows;
    const int64_t room = SCRATCH_FLOATS / (2 * padded);
    if (room == 0)
        return "a norm on the CPU is at most 524288 wide";
    const int64_t bands = lesser(lesser(room, MAX_BANDS), bt_ceil_div(rows, MIN_BAND_ROWS));
    float *sums = shared_scratch(launch);
#pragma omp parallel for num_threads(threads_for(launch, rows * args->width))
    for (int64_t band = 0; band < bands; band++) {
        float *own = memset(sums + band * 2 * padded, 0, 2 * padded * sizeof(float));
        for (int64_t row = rows * band / bands; row < rows * (band + 1) / bands; row++)
            differentiate_row(args, row, own, own + padded);
    }

    bt_column_sum_args total = {BT_REAL_F32,           bands,         args->width, 2 * padded, sums,
                                args->d_weight_addend, args->d_weight};
    ISA(column_sum)(&total, launch);
    total.x = sums + padded;
    total.addend = args->d_bias_addend;
    total.sums = args->d_bias;
    if (args->d_bias)
        ISA(column_sum)(&total, launch);
    if (args->maximum)
        *args->maximum =
            ISA(greatest_magnitude)(reals_at(args->dx, args->type, 0), rows * args->width, launch);
    return NULL;
}
