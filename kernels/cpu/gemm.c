/* Cache-blocked GEMM. A thread owns a block of the result and packs its own operands, so threads
 * never wait for one another, and an element's terms are added in an order that only k decides. */
#include "kernels/cpu/activation.h"
#include "kernels/cpu/fp8.h"
#include "kernels/cpu/tile.h"
#include "kernels/workspace.h"

/* A block of b stays in the second-level cache while strips of a pass through the first. */
enum {
    BLOCK_ROWS = 1536,
    BLOCK_COLUMNS = 256,
    BLOCK_DEPTH = 256,
    SUM_STRIDE = BLOCK_COLUMNS + 16, /* off a power of two, to spread over the cache's sets */
    FEW_ROWS = 3,
    ROWS_AHEAD = 4,
    BAND_ROWS = 48,
    MOST_PREFETCHES = 3 * WIDE_ROWS + BLOCK_DEPTH, /* a strip's destination, and the next band */
};

typedef struct {
    float b[BLOCK_COLUMNS / WIDE_COLUMNS][BLOCK_DEPTH][WIDE_COLUMNS];
    float strip[WIDE_ROWS][BLOCK_DEPTH]; /* of a k-major `a` */
    float band[BLOCK_DEPTH][BAND_ROWS];  /* of any other */
    float sums[BLOCK_ROWS][SUM_STRIDE];
    prefetch_run prefetches[MOST_PREFETCHES];
} buffers;
_Static_assert(sizeof(buffers) <= SCRATCH_FLOATS * sizeof(float), "the buffers must fit");

typedef struct {
    int64_t first, count;
} range;

/* The arrays of the epilogue, from one element of the result on. */
typedef struct {
    reals out, in,
        activated;  /* `in` is the addend or the saved input; the last two may be absent */
    int64_t spread; /* elements of `out` and `in` for each of the result */
} destination;

INLINE destination destination_of(const bt_gemm_args *args, int64_t row, int64_t column)
{
    if (args->epilogue == BT_EPILOGUE_STORE) {
        const int64_t place = row * args->out_stride + column;
        return (destination){reals_at(args->out, args->out_type, place),
                             reals_at(args->addend, args->out_type, place),
                             {0},
                             1};
    }
    const int64_t place = row * args->n + column, inputs = bt_inputs_per_output(args->function);
    if (args->epilogue == BT_EPILOGUE_ACTIVATE)
        return (destination){reals_at(args->out, args->type, place),
                             {0},
                             reals_at(args->activated, args->type, inputs == 2 ? place / 2 : place),
                             1};
    return (destination){reals_at(args->out, args->type, place * inputs),
                         reals_at(args->saved, args->type, place * inputs),
                         {0},
                         inputs};
}

/* The epilogue, for part of a row. */
static void finish(const bt_gemm_args *args, float *sums, int64_t row, range columns)
{
    const int64_t count = columns.count;
    const destination to = destination_of(args, row, columns.first);
    const reals bias = reals_at(args->bias, BT_REAL_F32, columns.first);
    if (args->epilogue == BT_EPILOGUE_GRADIENT) {
        for (int64_t i = 0; bias.data && i < count; i += LANES)
            put(sums + i, get(sums + i) + load(bias, i, count));
        ISA(differentiate)(args->function, args->limit, floats(sums), to.in, to.out, count);
        return;
    }
    for (int64_t i = 0; i < count; i += LANES)
        store(to.out, i, count, plus(plus(get(sums + i), bias, i, count), to.in, i, count));
    if (args->epilogue == BT_EPILOGUE_ACTIVATE)
        ISA(activate)
    (args->function, args->limit, to.out, to.activated,
     count / bt_inputs_per_output(args->function));
}

INLINE prefetch_run run_of(reals x, int64_t count)
{
    return (prefetch_run){x.data, bt_ceil_div(count * (int64_t)bt_real_bytes(x.type), CACHE_LINE)};
}

static void queue_destination(const bt_gemm_args *args, range rows, range columns,
                              prefetch_queue *prefetches)
{
    for (int64_t row = rows.first; row < rows.first + rows.count; row++) {
        const destination to = destination_of(args, row, columns.first);
        *prefetches->end++ = run_of(to.out, columns.count * to.spread);
        if (to.in.data && to.in.data != to.out.data)
            *prefetches->end++ = run_of(to.in, columns.count * to.spread);
        if (to.activated.data)
            *prefetches->end++ =
                run_of(to.activated, columns.count / bt_inputs_per_output(args->function));
    }
}

/* Part of an operand, as it lies in memory. */
static matrix part_of(const bt_gemm_operand *operand, bt_real type, range lines, range depth)
{
    const range rows = operand->k_major ? lines : depth, columns = operand->k_major ? depth : lines;
    return (matrix){reals_at(operand->data, type, rows.first * operand->stride + columns.first),
                    operand->stride, rows.count, columns.count};
}

INLINE void prefetch_row(const matrix *x, int64_t row)
{
    if (row >= x->rows)
        return;
    const prefetch_run wanted = run_of(skip(x->start, row * x->stride), x->columns);
    for (int64_t i = 0; i < wanted.lines; i++)
        __builtin_prefetch(wanted.start + i * CACHE_LINE, 0, 2);
}

static void pack_b(const bt_gemm_args *args, range columns, range depth, buffers *own)
{
    if (!args->b.k_major) {
        const matrix b = part_of(&args->b, args->type, columns, depth);
        for (int64_t p = 0; p < depth.count; p++) {
            prefetch_row(&b, p + ROWS_AHEAD);
            for (int64_t j = 0; j < bt_round_up(columns.count, WIDE_COLUMNS); j += LANES)
                put(&own->b[j / WIDE_COLUMNS][p][j % WIDE_COLUMNS],
                    load(skip(b.start, p * b.stride), j, columns.count));
        }
        return;
    }
    for (int64_t j = 0; j < columns.count; j += WIDE_COLUMNS) {
        const range panel = {columns.first + j, lesser(WIDE_COLUMNS, columns.count - j)};
        const matrix b = part_of(&args->b, args->type, panel, depth);
        if (panel.count < WIDE_COLUMNS) /* stale subnormal numbers would be slow */
            memset(own->b[j / WIDE_COLUMNS], 0, sizeof own->b[0]);
        ISA(copy_transposed)(&b, own->b[j / WIDE_COLUMNS][0], WIDE_COLUMNS);
    }
}

/* An `a` that is not k-major is copied a band of strips at a time, to read whole cache lines. */
static void copy_band(const bt_gemm_args *args, range rows, range depth, buffers *own)
{
    const matrix a = part_of(&args->a, args->type, rows, depth);
    if (rows.count < BAND_ROWS)
        memset(own->band, 0, depth.count * sizeof own->band[0]);
    ISA(copy_rows)(&a, own->band[0], BAND_ROWS);
}

static void add_band_to_a_sums(const bt_gemm_args *args, range rows, range depth, buffers *own)
{
    const float *before = depth.first > 0 ? args->a_sums : args->a_sums_addend;
    const reals addend = reals_at(before, BT_REAL_F32, rows.first);
    vector sums[BAND_ROWS / LANES] = {0};
    for (int64_t p = 0; p < depth.count; p++)
        for (int i = 0; i < BAND_ROWS; i += LANES)
            sums[i / LANES] += get(own->band[p] + i);
    for (int64_t i = 0; i < rows.count; i += LANES)
        store(floats(args->a_sums + rows.first), i, rows.count,
              plus(sums[i / LANES], addend, i, rows.count));
}

/* A k-major `a` is read where it lies, unless it must be widened or padded. */
static left_operand k_major_strip(const bt_gemm_args *args, range rows, range depth, buffers *own)
{
    const matrix a = part_of(&args->a, args->type, rows, depth);
    if (args->type == BT_REAL_F32 && rows.count == WIDE_ROWS)
        return (left_operand){(const float *)a.start.data, a.stride, 1};
    if (rows.count < WIDE_ROWS)
        memset(own->strip, 0, sizeof own->strip);
    ISA(copy_rows)(&a, own->strip[0], BLOCK_DEPTH);
    return (left_operand){own->strip[0], BLOCK_DEPTH, 1};
}

/* `next` is the part of `a` that follows; each strip asks for its share of that. */
static void multiply_band(const bt_gemm_args *args, range rows, range columns, range depth,
                          const matrix *next, float (*sums)[SUM_STRIDE], buffers *own)
{
    const bool last = depth.first + depth.count == args->k;
    const int64_t share = bt_ceil_div(next->rows, bt_ceil_div(rows.count, WIDE_ROWS));
    if (!args->a.k_major)
        copy_band(args, rows, depth, own);
    if (args->a_sums && columns.first == 0)
        add_band_to_a_sums(args, rows, depth, own);
    for (int64_t i = 0, asked = 0; i < rows.count; i += WIDE_ROWS) {
        const range strip = {rows.first + i, lesser(WIDE_ROWS, rows.count - i)};
        const left_operand a = args->a.k_major ? k_major_strip(args, strip, depth, own)
                                               : (left_operand){own->band[0] + i, 1, BAND_ROWS};
        prefetch_queue prefetches = {own->prefetches, own->prefetches};
        if (last)
            queue_destination(args, strip, columns, &prefetches);
        for (const int64_t end = lesser(asked + share, next->rows); asked < end; asked++)
            *prefetches.end++ = run_of(skip(next->start, asked * next->stride), next->columns);
        for (int64_t j = 0; j < columns.count; j += WIDE_COLUMNS) {
            const float *b = own->b[j / WIDE_COLUMNS][0];
            ISA(multiply_wide_tile)
            (&a, b, columns.count - j, depth.count, sums[i] + j, SUM_STRIDE, depth.first > 0,
             &prefetches);
        }
        for (int64_t row = 0; last && row < strip.count; row++)
            finish(args, sums[i + row], strip.first + row, columns);
    }
}

static void multiply_slice(const bt_gemm_args *args, range rows, range columns, range depth,
                           buffers *own)
{
    const int64_t height = args->a.k_major ? WIDE_ROWS : BAND_ROWS;
    pack_b(args, columns, depth, own);
    for (int64_t i = 0; i < rows.count; i += height) {
        const range band = {rows.first + i, lesser(height, rows.count - i)};
        const range below = {band.first + band.count, lesser(height, rows.count - i - band.count)};
        const matrix next = part_of(&args->a, args->type, below, depth);
        /* Sums that no later slice adds to can all use the same, warm rows. */
        multiply_band(args, band, columns, depth, &next,
                      own->sums + (depth.count == args->k ? 0 : i), own);
    }
}

static void multiply_block(const bt_gemm_args *args, range rows, range columns, buffers *own)
{
    const int64_t slice = bt_round_up(bt_ceil_div(args->k, bt_ceil_div(args->k, BLOCK_DEPTH)), 16);
    for (int64_t p = 0; p < args->k; p += slice)
        multiply_slice(args, rows, columns, (range){p, lesser(slice, args->k - p)}, own);
}

/* Skinny GEMM: decoding reads each weight about once, so packing it would double the work. */
static void multiply_few_rows(const bt_gemm_args *args, range rows, range columns, buffers *own)
{
    for (int64_t j = 0; j < columns.count; j++)
        for (int64_t i = 0; i < rows.count; i++)
            own->sums[i][j] = ISA(dot)(
                reals_at(args->a.data, args->type, (rows.first + i) * args->a.stride),
                reals_at(args->b.data, args->type, (columns.first + j) * args->b.stride), args->k);
    for (int64_t i = 0; i < rows.count; i++)
        finish(args, own->sums[i], rows.first + i, columns);
}

typedef struct {
    int64_t rows, columns, across, count;
} blocking;

/* The blocks that finish soonest, when packing an element costs as much as PACKING
 * multiply-adds. */
static blocking choose_blocks(int64_t m, int64_t n, int threads)
{
    enum { PACKING = 2 * LANES };
    blocking best = {0};
    int64_t least = INT64_MAX;
    for (int extra = 0; extra < threads; extra++) {
        blocking plan;
        plan.columns =
            bt_round_up(bt_ceil_div(n, bt_ceil_div(n, BLOCK_COLUMNS) + extra), WIDE_COLUMNS);
        plan.across = bt_ceil_div(n, plan.columns);
        const int64_t rounds = bt_ceil_div(plan.across * bt_ceil_div(m, BLOCK_ROWS), threads);
        plan.rows = bt_round_up(bt_ceil_div(m, rounds * threads / plan.across), WIDE_ROWS);
        plan.count = plan.across * bt_ceil_div(m, plan.rows);
        const int64_t cost =
            bt_ceil_div(plan.count, threads) * (plan.rows + PACKING) * (plan.columns + PACKING / 2);
        if (cost < least) {
            least = cost;
            best = plan;
        }
    }
    return best;
}

static void multiply(const bt_gemm_args *args, const bt_launch *launch)
{
    const bool few = args->m <= FEW_ROWS && args->a.k_major && args->b.k_major;
    const int threads = threads_for(launch, (args->m + 8) * args->n * args->k / 32);
    const blocking plan = choose_blocks(args->m, args->n, threads);
#pragma omp parallel for num_threads(threads) schedule(dynamic)
    for (int64_t block = 0; block < plan.count; block++) {
        const int64_t top = block / plan.across * plan.rows;
        const int64_t left = block % plan.across * plan.columns;
        (few ? multiply_few_rows : multiply_block)(
            args, (range){top, lesser(plan.rows, args->m - top)},
            (range){left, lesser(plan.columns, args->n - left)}, thread_scratch(launch));
    }
}

bt_fault ISA(gemm)(const bt_gemm_args *args, const bt_launch *launch)
{
    if (args->rank > 0)
        return "only a GPU's GEMM takes a low-rank term";
    const bt_gemm_args wide = bt_gemm_is_fp8(args) ? ISA(widen_operands)(args, launch) : *args;
    multiply(&wide, launch);
    if (args->maximum) {
        int64_t count;
        const reals source = reals_at(bt_gemm_amax_source(args, &count), args->type, 0);
        *args->maximum = ISA(greatest_magnitude)(source, count, launch);
    }
    return NULL;
}
