#include "kernels/cpu/tile.h"

enum { MOST_VECTORS = WIDE_COLUMNS / LANES, TERMS_PER_LINE = 2 };

/* The sizes are constants wherever this is used, so the sums stay in registers. */
typedef struct {
    int rows, vectors;
    left_operand a;
    const float *b;
    int64_t b_stride;
} operands;

typedef vector tile_sums[TILE_ROWS][MOST_VECTORS];

INLINE void add_term(operands *x, tile_sums sums)
{
#pragma GCC unroll 8
    for (int i = 0; i < x->rows; i++) {
        const vector element = splat(x->a.data[i * x->a.row_step]);
#pragma GCC unroll 4
        for (int j = 0; j < x->vectors; j++)
            sums[i][j] += element * get(x->b + j * LANES);
    }
    x->a.data += x->a.depth_step;
    x->b += x->b_stride;
}

INLINE void multiply(operands x, int64_t depth, float *c, int64_t c_stride, bool accumulate,
                     prefetch_queue *prefetches)
{
    tile_sums sums;
#pragma GCC unroll 8
    for (int i = 0; i < x.rows; i++) {
#pragma GCC unroll 4
        for (int j = 0; j < x.vectors; j++) {
            sums[i][j] = splat(0);
            __builtin_prefetch(c + i * c_stride + j * LANES);
        }
    }
    while (prefetches && prefetches->next < prefetches->end &&
           prefetches->next->lines * TERMS_PER_LINE <= depth) {
        const prefetch_run wanted = *prefetches->next++;
        depth -= wanted.lines * TERMS_PER_LINE;
        for (int64_t i = 0; i < wanted.lines; i++) {
            __builtin_prefetch(wanted.start + i * CACHE_LINE, 0, 2);
#pragma GCC unroll 2
            for (int term = 0; term < TERMS_PER_LINE; term++)
                add_term(&x, sums);
        }
    }
#pragma GCC unroll 2
    for (; depth > 0; depth--)
        add_term(&x, sums);
#pragma GCC unroll 8
    for (int i = 0; i < x.rows; i++, c += c_stride) {
#pragma GCC unroll 4
        for (int j = 0; j < x.vectors; j++)
            put(c + j * LANES, accumulate ? get(c + j * LANES) + sums[i][j] : sums[i][j]);
    }
}

void ISA(multiply_tile)(const left_operand *a, const float *b, int64_t b_stride, int64_t depth,
                        float *c, int64_t c_stride, bool accumulate)
{
    multiply((operands){TILE_ROWS, 2, *a, b, b_stride}, depth, c, c_stride, accumulate, NULL);
}

void ISA(multiply_wide_tile)(const left_operand *a, const float *b, int64_t columns, int64_t depth,
                             float *c, int64_t c_stride, bool accumulate,
                             prefetch_queue *prefetches)
{
    const operands whole = {WIDE_ROWS, MOST_VECTORS, *a, b, WIDE_COLUMNS};
    const operands narrow = {WIDE_ROWS, 2, *a, b, WIDE_COLUMNS};
    if (columns > TILE_COLUMNS)
        multiply(whole, depth, c, c_stride, accumulate, prefetches);
    else
        multiply(narrow, depth, c, c_stride, accumulate, prefetches);
}

void ISA(copy_rows)(const matrix *from, float *to, int64_t stride)
{
    const matrix x = *from;
    for (int64_t row = 0; row < x.rows; row++)
        for (int64_t i = 0; i < x.columns; i += LANES)
            put(to + row * stride + i, load(skip(x.start, row * x.stride), i, x.columns));
}

INLINE void transpose_square(reals from, int64_t from_stride, float *to, int64_t to_stride)
{
    vector square[LANES];
#pragma GCC unroll 16
    for (int i = 0; i < LANES; i++)
        square[i] = load_whole(skip(from, i * from_stride));
    transpose(square);
#pragma GCC unroll 16
    for (int i = 0; i < LANES; i++)
        put(to + i * to_stride, square[i]);
}

void ISA(copy_transposed)(const matrix *from, float *to, int64_t stride)
{
    const matrix x = *from;
    for (int64_t row = 0; row < x.rows; row += LANES) {
        for (int64_t column = 0; column < x.columns; column += LANES) {
            matrix square = {skip(x.start, row * x.stride + column), x.stride,
                             lesser(LANES, x.rows - row), lesser(LANES, x.columns - column)};
            float padded[LANES * LANES];
            if (square.rows < LANES || square.columns < LANES) {
                ISA(copy_rows)(&square, memset(padded, 0, sizeof padded), LANES);
                square.start = floats(padded);
                square.stride = LANES;
            }
            transpose_square(square.start, square.stride, to + column * stride + row, stride);
        }
    }
}

float ISA(dot)(reals a, reals b, int64_t count)
{
    vector sums[4] = {0};
    int64_t i = 0;
    for (; i + 4 * LANES <= count; i += 4 * LANES)
        for (int j = 0; j < 4; j++)
            sums[j] += load_whole(skip(a, i + j * LANES)) * load_whole(skip(b, i + j * LANES));
    for (; i < count; i += LANES)
        sums[0] += load(a, i, count) * load(b, i, count);
    return sum_of_lanes(sums[0] + sums[1] + (sums[2] + sums[3]));
}
