/* A map works on a strip of its last dim at a time, so that the choice of types and function is
 * made once for many elements. */
#include "kernels/cpu/isa.h"

enum { STRIP = 512, COLUMNS = 64 };

typedef struct {
    int64_t y_first, count, firsts[BT_MAP_OPERANDS];
} strip;

static strip strip_at(const bt_map_args *args, int64_t row, int64_t column)
{
    int last = args->rank - 1;
    strip s = {row * args->sizes[last] + column,
               .count = lesser(STRIP, args->sizes[last] - column)};
    for (int dim = last; dim >= 0; dim--) {
        int64_t index = dim == last ? column : row % args->sizes[dim];
        row /= dim == last ? 1 : args->sizes[dim];
        for (int i = 0; i < BT_MAP_OPERANDS; i++)
            s.firsts[i] += index * args->operands[i].strides[dim];
    }
    return s;
}

static void map_integers(const bt_map_args *args, strip s)
{
    for (int64_t j = 0; j < s.count; j++) {
        int64_t x[BT_MAP_OPERANDS];
        for (int i = 0; i < BT_MAP_OPERANDS; i++) {
            const bt_strided *operand = &args->operands[i];
            int64_t at = s.firsts[i] + j * operand->strides[args->rank - 1];
            x[i] = operand->data ? bt_load_integer(operand->data, operand->type, at)
                                 : (int64_t)args->number;
        }
        x[0] = args->function == BT_FUNCTION_INDEX ? s.y_first + j : x[0];
        bt_store_integer(args->y, args->y_type, s.y_first + j,
                         bt_apply_to_integers(args->function, x[0], x[1], x[2]));
    }
}

static const float *reals_of(const bt_map_args *args, const strip *s, int i, float *buffer)
{
    const bt_strided operand = args->operands[i];
    const int64_t stride = operand.strides[args->rank - 1], first = s->firsts[i];
    if (operand.data && operand.type == BT_ELEMENT_F32 && stride == 1)
        return (const float *)operand.data + first;
    if (operand.data && stride != 0) {
        for (int64_t j = 0; j < s->count; j++)
            buffer[j] = bt_load_real(operand.data, operand.type, first + j * stride);
        return buffer;
    }
    float same =
        operand.data ? bt_load_real(operand.data, operand.type, first) : (float)args->number;
    for (int64_t j = 0; j < s->count; j++)
        buffer[j] = same;
    return buffer;
}

static void map_reals(const bt_map_args *args, strip s)
{
    float buffers[BT_MAP_OPERANDS][STRIP], y[STRIP];
    const float *a = reals_of(args, &s, 0, buffers[0]), *b = reals_of(args, &s, 1, buffers[1]);
    const float *c = args->function == BT_FUNCTION_SELECT ? reals_of(args, &s, 2, buffers[2]) : b;
#define APPLY(function)                                                                            \
    for (int64_t j = 0; j < s.count; j++)                                                          \
    y[j] = bt_apply_to_reals(function, a[j], b[j], c[j])
    /* The commonest get a loop of their own, which the compiler vectorises. */
    if (args->function == BT_FUNCTION_MULTIPLY)
        APPLY(BT_FUNCTION_MULTIPLY);
    else if (args->function == BT_FUNCTION_ADD)
        APPLY(BT_FUNCTION_ADD);
    else if (args->function == BT_FUNCTION_SUBTRACT)
        APPLY(BT_FUNCTION_SUBTRACT);
    else
        APPLY(args->function);
#undef APPLY
    if (args->y_type == BT_ELEMENT_F32)
        memcpy((float *)args->y + s.y_first, y, (size_t)s.count * sizeof *y);
    for (int64_t j = 0; args->y_type != BT_ELEMENT_F32 && j < s.count; j++)
        bt_store_real(args->y, args->y_type, s.y_first + j, y[j]);
}

bt_fault ISA(map)(const bt_map_args *args, const bt_launch *launch)
{
    const int64_t count = bt_map_count(args), width = args->sizes[args->rank - 1];
#pragma omp parallel for collapse(2) num_threads(threads_for(launch, count))
    for (int64_t row = 0; row < count / width; row++)
        for (int64_t column = 0; column < width; column += STRIP)
            (args->integers ? map_integers : map_reals)(args, strip_at(args, row, column));
    return NULL;
}

static void reduce_columns(const bt_reduce_args *args, int64_t outer, int64_t first)
{
    const int64_t count = lesser(COLUMNS, args->inner - first);
    bt_partial_reduction results[COLUMNS];
    for (int64_t j = 0; j < count; j++)
        results[j] = bt_reduce_element(args, outer, 0, first + j);
    for (int64_t along = 1; along < args->length; along++)
        for (int64_t j = 0; j < count; j++)
            results[j] = bt_reduce_together(args->kind, results[j],
                                            bt_reduce_element(args, outer, along, first + j));
    for (int64_t j = 0; j < count; j++)
        bt_reduce_store(args, outer * args->inner + first + j, results[j]);
}

bt_fault ISA(reduce)(const bt_reduce_args *args, const bt_launch *launch)
{
    const int threads = threads_for(launch, args->outer * args->length * args->inner);
#pragma omp parallel for collapse(2) num_threads(threads)
    for (int64_t outer = 0; outer < args->outer; outer++)
        for (int64_t first = 0; first < args->inner; first += COLUMNS)
            reduce_columns(args, outer, first);
    return NULL;
}
