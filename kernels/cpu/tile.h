/* The GEMM micro-kernels, and the copies that pack their operands. */
#ifndef BT_KERNELS_CPU_TILE_H
#define BT_KERNELS_CPU_TILE_H

#include "kernels/cpu/vector.h"

/* As many sums as leave registers for a row of one operand and an element of the other. */
enum { TILE_ROWS = LANES == 16 ? 8 : LANES == 8 ? 6 : 4, TILE_COLUMNS = 2 * LANES };

/* With 32 registers there is room for a wider tile, which loads less for each term. */
enum { WIDE_ROWS = LANES == 16 ? 6 : TILE_ROWS, WIDE_COLUMNS = (LANES == 16 ? 4 : 2) * LANES };

enum { CACHE_LINE = 64 };

/* Element (i, p) is data[i * row_step + p * depth_step]. */
typedef struct {
    const float *data;
    int64_t row_step, depth_step;
} left_operand;

/* c[i, j] is set to, or grows by, the sum over p < depth of a(i, p) * b[p, j], for a whole tile. */
void ISA(multiply_tile)(const left_operand *a, const float *b, int64_t b_stride, int64_t depth,
                        float *c, int64_t c_stride, bool accumulate);

/* Cache lines to prefetch. Asked for all at once, they would stall the core. */
typedef struct {
    const char *start;
    int64_t lines;
} prefetch_run;

typedef struct {
    prefetch_run *next, *end;
} prefetch_queue;

/* The same for at least `columns` of a wide tile, whose b is packed. Between its terms it
 * prefetches as many runs as it has time for into the second-level cache. */
void ISA(multiply_wide_tile)(const left_operand *a, const float *b, int64_t columns, int64_t depth,
                             float *c, int64_t c_stride, bool accumulate,
                             prefetch_queue *prefetches);

float ISA(dot)(reals a, reals b, int64_t count);

/* Rows of real numbers in memory. */
typedef struct {
    reals start;
    int64_t stride, rows, columns;
} matrix;

/* Copies to floats. Each row is padded with zeros to whole vectors. */
void ISA(copy_rows)(const matrix *from, float *to, int64_t stride);

/* Writes to[column * stride + row], padded with zeros to whole vectors both ways. */
void ISA(copy_transposed)(const matrix *from, float *to, int64_t stride);

#endif
