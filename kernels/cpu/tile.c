#include "kernels/cpu/tile.h"

void ISA(multiply_tile)(const left_operand *a, const float *b, int64_t b_stride, int64_t depth,
                        float *c, int64_t c_stride, bool accumulate)
{
    vector sums[TILE_ROWS][2];
#pragma GCC unroll 8
    for (int i = 0; i < TILE_ROWS; i++) {
        sums[i][0] = sums[i][1] = splat(0);
        __builtin_prefetch(c + i * c_stride);
        __builtin_prefetch(c + i * c_stride + LANES);
    }
    const float *column = a->data;
#pragma GCC unroll 2
    for (; depth > 0; depth--, column += a->depth_step, b += b_stride) {
        const vector low = get(b), high = get(b + LANES);
#pragma GCC unroll 8
        for (int i = 0; i < TILE_ROWS; i++) {
            const vector element = splat(column[i * a->row_step]);
            sums[i][0] += element * low;
            sums[i][1] += element * high;
        }
    }
#pragma GCC unroll 8
    for (int i = 0; i < TILE_ROWS; i++, c += c_stride) {
        put(c, accumulate ? get(c) + sums[i][0] : sums[i][0]);
        put(c + LANES, accumulate ? get(c + LANES) + sums[i][1] : sums[i][1]);
    }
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
