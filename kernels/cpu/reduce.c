#include "kernels/cpu/vector.h"

enum { MAX_PARTS = 256, RUN = 512 };

/* Short runs are summed in fp32, and the runs in double precision. */
static double sum_range(const bt_sum_args *args, int64_t first, int64_t end)
{
    double total = 0;
    for (; first < end; first += RUN) {
        vector sums = {0};
        for (int64_t i = first; i < lesser(first + RUN, end); i += LANES) {
            const vector x = load(floats(args->x), i, end);
            sums += args->squares ? x * x : x;
        }
        total += sum_of_lanes(sums);
    }
    return total;
}

bt_fault ISA(sum)(const bt_sum_args *args, const bt_launch *launch)
{
    const int64_t length = bt_round_up(bt_ceil_div(args->count, MAX_PARTS), RUN);
    const int64_t count = bt_ceil_div(args->count, length);
    double parts[MAX_PARTS], total = 0;
#pragma omp parallel for num_threads(threads_for(launch, args->count))
    for (int64_t part = 0; part < count; part++)
        parts[part] = sum_range(args, part * length, lesser((part + 1) * length, args->count));
    for (int64_t part = 0; part < count; part++)
        total += parts[part];
    total *= args->scale ? *args->scale : 1;
    *args->total = (float)(total + (args->addend ? *args->addend : 0));
    return NULL;
}

enum { BAND_ROWS = 32 };

/* Sums a band of rows at a time, which keeps rounding errors small and the reads in order. */
static void sum_columns(const bt_column_sum_args *args, int64_t first, int64_t end)
{
    vector totals[RUN / LANES] = {0};
    for (int64_t top = 0; top < args->rows; top += BAND_ROWS) {
        const int64_t rows = lesser(BAND_ROWS, args->rows - top);
        const reals band = reals_at(args->x, args->type, top * args->stride);
        for (int64_t i = first; i < end; i += LANES) {
            vector sums = {0};
            for (int64_t row = 0; row < rows; row++)
                sums += load(skip(band, row * args->stride), i, end);
            totals[(i - first) / LANES] += sums;
        }
    }
    for (int64_t i = first; i < end; i += LANES)
        store(floats(args->sums), i, end,
              plus(totals[(i - first) / LANES], floats(args->addend), i, end));
}

bt_fault ISA(column_sum)(const bt_column_sum_args *args, const bt_launch *launch)
{
    const int threads = threads_for(launch, args->rows * args->width);
    const int64_t share = lesser(bt_round_up(bt_ceil_div(args->width, threads), 16), RUN);
#pragma omp parallel for num_threads(threads)
    for (int64_t first = 0; first < args->width; first += share)
        sum_columns(args, first, lesser(first + share, args->width));
    return NULL;
}

bt_fault ISA(checksum)(const bt_checksum_args *args, const bt_launch *launch)
{
    uint64_t sum = 0;
#pragma omp parallel for num_threads(threads_for(launch, args->count)) reduction(+ : sum)
    for (int64_t i = 0; i < args->count; i++)
        sum += bt_checksum_term(args, i);
    *args->sum += sum;
    return NULL;
}
