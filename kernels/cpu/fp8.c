/* No CPU that we build for multiplies in fp8, so these give the GPU's numbers without its speed. */
#include "kernels/cpu/fp8.h"

enum { RUN = 2048, SQUARE = 64, EXPONENT_GAP = (127 - 7) << 3 };

typedef uint8_t bytes __attribute__((vector_size(LANES)));

/* Below 2^-6 the numbers are multiples of 2^-9, which is the last place of 2^14. */
INLINE bytes narrow(vector x)
{
    const words size = (words)x & 0x7fffffff;
    const words normal = ((size + 0x7ffff + (size >> 20 & 1)) >> 20) - EXPONENT_GAP;
    const words tiny = (words)((vector)size + 0x1p14f) & 0xf;
    const vector code = choose((vector)size < 0x1p-6f, (vector)tiny, (vector)normal);
    const vector limited = choose((vector)size > 448, (vector)((words){0} + 0x7e), code);
    return __builtin_convertvector(((words)limited & 0x7f) | ((words)x >> 24 & 0x80), bytes);
}

INLINE vector widen(bytes x)
{
    const words code = __builtin_convertvector(x, words), size = code & 0x7f;
    const vector tiny = __builtin_convertvector((integers)size, vector) * 0x1p-9f;
    const vector value = choose((integers)size < 8, tiny, (vector)((size + EXPONENT_GAP) << 20));
    return (vector)((words)value | (code & 0x80) << 24);
}

/* Magnitudes are compared by their bits, so that a NaN is the greatest. */
static int32_t raise_to_magnitudes(int32_t greatest, reals x, int64_t first, int64_t end)
{
    integers most = {0};
    for (int64_t i = first; i < end; i += LANES) {
        const integers size = (integers)load(x, i, end) & 0x7fffffff;
        most = (integers)choose(size > most, (vector)size, (vector)most);
    }
    for (int lane = 0; lane < LANES; lane++)
        greatest = most[lane] > greatest ? most[lane] : greatest;
    return greatest;
}

float ISA(greatest_magnitude)(reals x, int64_t count, const bt_launch *launch)
{
    int32_t greatest = 0;
#pragma omp parallel for num_threads(threads_for(launch, count)) reduction(max : greatest)
    for (int64_t first = 0; first < count; first += RUN)
        greatest = raise_to_magnitudes(greatest, x, first, lesser(first + RUN, count));
    return bt_bits_float(greatest);
}

/* A row of zeros has no data. */
static reals row_in(const bt_quantize_args *args, row_order order, int64_t row)
{
    const int64_t source = order.sources ? order.sources[row] : row;
    return reals_at(source < 0 ? NULL : args->x, args->type,
                    source / (order.sources ? order.repeats : 1) * args->columns);
}

static void quantize_square(const bt_quantize_args *args, row_order order, int64_t top,
                            int64_t left)
{
    const int64_t rows = lesser(SQUARE, order.count - top);
    const int64_t columns = lesser(SQUARE, args->columns - left);
    const float factor = 1 / *args->scale;
    uint8_t square[SQUARE][SQUARE] = {0};
    for (int64_t i = 0; i < rows; i++) {
        const reals row = row_in(args, order, top + i);
        for (int64_t j = 0; row.data && j < columns; j += LANES) {
            const bytes x = narrow(load(skip(row, left), j, columns) * factor);
            memcpy(&square[i][j], &x, sizeof x);
        }
        if (args->plain)
            memcpy(args->plain + (top + i) * args->columns + left, square[i], columns);
    }
    for (int64_t j = 0; args->transposed && j < columns; j++)
        for (int64_t i = 0; i < rows; i++)
            args->transposed[(left + j) * args->rows + top + i] = square[i][j];
}

static void write_copies(const bt_quantize_args *args, row_order order, float maximum,
                         const bt_launch *launch)
{
    *args->scale = bt_fp8_scale(maximum);
#pragma omp parallel for num_threads(threads_for(launch, order.count * args->columns)) collapse(2)
    for (int64_t top = 0; top < order.count; top += SQUARE)
        for (int64_t left = 0; left < args->columns; left += SQUARE)
            quantize_square(args, order, top, left);
}

bt_fault ISA(quantize)(const bt_quantize_args *args, const bt_launch *launch)
{
    const int64_t count = args->rows * args->columns;
    const float maximum =
        args->maximum ? *args->maximum
                      : ISA(greatest_magnitude)(reals_at(args->x, args->type, 0), count, launch);
    write_copies(args, (row_order){.count = args->rows}, maximum, launch);
    return NULL;
}

bt_fault ISA(transpose_fp8)(const bt_transpose_fp8_args *args, const bt_launch *launch)
{
#pragma omp parallel for num_threads(threads_for(launch, args->rows * args->columns))
    for (int64_t top = 0; top < args->rows; top += SQUARE)
        for (int64_t j = 0; j < args->columns; j++)
            for (int64_t i = top; i < lesser(top + SQUARE, args->rows); i++)
                args->transposed[j * args->rows + i] = args->plain[i * args->columns + j];
    return NULL;
}

void ISA(quantize_in_order)(const bt_quantize_args *args, row_order order, const bt_launch *launch)
{
    int32_t greatest = 0;
#pragma omp parallel for num_threads(threads_for(launch, order.count * args->columns))             \
    reduction(max                                                                                  \
              : greatest)
    for (int64_t i = 0; i < order.count; i++) {
        const reals row = row_in(args, order, i);
        greatest = row.data ? raise_to_magnitudes(greatest, row, 0, args->columns) : greatest;
    }
    write_copies(args, order, bt_bits_float(greatest), launch);
}

static bt_gemm_operand widen_operand(const bt_gemm_args *args, bt_gemm_operand from, int64_t lines,
                                     float scale, void *to, const bt_launch *launch)
{
    const int64_t k = args->k;
#pragma omp parallel for num_threads(threads_for(launch, lines *k))
    for (int64_t line = 0; line < lines; line++) {
        const uint8_t *codes = (const uint8_t *)from.data + line * from.stride;
        for (int64_t p = 0; p < k; p += LANES) {
            bytes x = {0};
            if (p + LANES <= k)
                memcpy(&x, codes + p, LANES);
            else
                memcpy(&x, codes + p, k - p);
            store(reals_at(to, args->type, line * k), p, k, widen(x) * scale);
        }
    }
    return (bt_gemm_operand){to, k, true};
}

bt_gemm_args ISA(widen_operands)(const bt_gemm_args *args, const bt_launch *launch)
{
    void *for_a = launch->workspace, *for_b = reals_at(for_a, args->type, args->m * args->k).data;
    bt_gemm_args wide = *args;
    wide.a = widen_operand(args, args->a, args->m, *args->a_scale, for_a, launch);
    wide.b = widen_operand(args, args->b, args->n, *args->b_scale, for_b, launch);
    wide.a_scale = wide.b_scale = NULL;
    return wide;
}
