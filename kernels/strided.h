/* The primitives: a function of up to three arrays, element by element, and a reduction. They take
 * any type and layout. The compiler makes faster kernels out of runs of them. */
#ifndef BT_KERNELS_STRIDED_H
#define BT_KERNELS_STRIDED_H

#include "kernels/elements.h"

/* Those up to BT_FUNCTION_SIGN are exact on integers. */
typedef enum {
    BT_FUNCTION_COPY,
    BT_FUNCTION_ADD,
    BT_FUNCTION_SUBTRACT,
    BT_FUNCTION_MULTIPLY,
    BT_FUNCTION_MAXIMUM,
    BT_FUNCTION_MINIMUM,
    BT_FUNCTION_LESS,
    BT_FUNCTION_LESS_EQUAL,
    BT_FUNCTION_EQUAL,
    BT_FUNCTION_SELECT, /* a ? b : c */
    BT_FUNCTION_ABS,
    BT_FUNCTION_SIGN,
    BT_FUNCTION_DIVIDE,
    BT_FUNCTION_POWER,
    BT_FUNCTION_EXP,
    BT_FUNCTION_LOG,
    BT_FUNCTION_SQRT,
    BT_FUNCTION_RSQRT,
    BT_FUNCTION_TANH,
    BT_FUNCTION_SIGMOID,
    BT_FUNCTION_ERF,
    BT_FUNCTION_SIN,
    BT_FUNCTION_COS,
    BT_FUNCTION_FLOOR,
    BT_FUNCTION_INDEX, /* of the element, as an integer */
} bt_function;

enum { BT_STRIDED_RANK_MAX = 8, BT_MAP_OPERANDS = 3 };

typedef struct {
    const void *data; /* NULL for the map's `number` everywhere */
    bt_element type;
    int64_t strides[BT_STRIDED_RANK_MAX]; /* in elements; 0 repeats */
} bt_strided;

/* y is dense. It may be an operand that has its type and layout. */
typedef struct {
    bt_function function;
    bool integers; /* the arithmetic is on int64_t, and otherwise in fp32 */
    int rank;      /* at least 1 */
    int64_t sizes[BT_STRIDED_RANK_MAX];
    bt_strided operands[BT_MAP_OPERANDS];
    double number;
    bt_element y_type;
    void *y;
} bt_map_args;

BT_INLINE int64_t bt_map_count(const bt_map_args *args)
{
    int64_t count = 1;
    for (int dim = 0; dim < args->rank; dim++)
        count *= args->sizes[dim];
    return count;
}

BT_INLINE int64_t bt_apply_to_integers(bt_function function, int64_t a, int64_t b, int64_t c)
{
    /* clang-format off */
    switch (function) {
    case BT_FUNCTION_ADD:        return (int64_t)((uint64_t)a + (uint64_t)b);
    case BT_FUNCTION_SUBTRACT:   return (int64_t)((uint64_t)a - (uint64_t)b);
    case BT_FUNCTION_MULTIPLY:   return (int64_t)((uint64_t)a * (uint64_t)b);
    case BT_FUNCTION_MAXIMUM:    return a > b ? a : b;
    case BT_FUNCTION_MINIMUM:    return a < b ? a : b;
    case BT_FUNCTION_LESS:       return a < b;
    case BT_FUNCTION_LESS_EQUAL: return a <= b;
    case BT_FUNCTION_EQUAL:      return a == b;
    case BT_FUNCTION_SELECT:     return a ? b : c;
    case BT_FUNCTION_ABS:        return a < 0 ? (int64_t)(0 - (uint64_t)a) : a;
    case BT_FUNCTION_SIGN:       return (a > 0) - (a < 0);
    default:                     return a;
    }
    /* clang-format on */
}

/* The greater or lesser of a NaN and a number is a NaN. */
BT_INLINE float bt_apply_to_reals(bt_function function, float a, float b, float c)
{
    /* clang-format off */
    switch (function) {
    case BT_FUNCTION_ADD:        return a + b;
    case BT_FUNCTION_SUBTRACT:   return a - b;
    case BT_FUNCTION_MULTIPLY:   return a * b;
    case BT_FUNCTION_MAXIMUM:    return a > b || isnan(a) ? a : b;
    case BT_FUNCTION_MINIMUM:    return a < b || isnan(a) ? a : b;
    case BT_FUNCTION_LESS:       return (float)(a < b);
    case BT_FUNCTION_LESS_EQUAL: return (float)(a <= b);
    case BT_FUNCTION_EQUAL:      return (float)(a == b);
    case BT_FUNCTION_SELECT:     return a != 0 ? b : c;
    case BT_FUNCTION_ABS:        return fabsf(a);
    case BT_FUNCTION_SIGN:       return (float)((a > 0) - (a < 0));
    case BT_FUNCTION_DIVIDE:     return a / b;
    case BT_FUNCTION_POWER:      return powf(a, b);
    case BT_FUNCTION_EXP:        return expf(a);
    case BT_FUNCTION_LOG:        return logf(a);
    case BT_FUNCTION_SQRT:       return sqrtf(a);
    case BT_FUNCTION_RSQRT:      return 1 / sqrtf(a);
    case BT_FUNCTION_TANH:       return tanhf(a);
    case BT_FUNCTION_SIGMOID:    return 1 / (1 + expf(-a));
    case BT_FUNCTION_ERF:        return erff(a);
    case BT_FUNCTION_SIN:        return sinf(a);
    case BT_FUNCTION_COS:        return cosf(a);
    case BT_FUNCTION_FLOOR:      return floorf(a);
    default:                     return a;
    }
    /* clang-format on */
}

typedef enum { BT_REDUCE_SUM, BT_REDUCE_MAXIMUM, BT_REDUCE_ARGMAX } bt_reduction_kind;

/* Reduces x [outer, length, inner] to y [outer, inner], in double precision. The first of equal
 * maxima is the one named, and a NaN counts as the greatest. */
typedef struct {
    bt_reduction_kind kind;
    bt_element x_type, y_type;
    int64_t outer, length, inner;
    const void *x;
    void *y;
} bt_reduce_args;

/* A reduction so far. */
typedef struct {
    double value;
    int64_t index; /* of the maximum; -1 before any element */
} bt_partial_reduction;

BT_INLINE bt_partial_reduction bt_reduce_element(const bt_reduce_args *args, int64_t outer,
                                                 int64_t along, int64_t inner)
{
    int64_t at = (outer * args->length + along) * args->inner + inner;
    bt_partial_reduction one = {bt_element_is_real(args->x_type)
                                    ? bt_load_real(args->x, args->x_type, at)
                                    : (double)bt_load_integer(args->x, args->x_type, at),
                                along};
    return one;
}

BT_INLINE bt_partial_reduction bt_reduce_together(bt_reduction_kind kind, bt_partial_reduction a,
                                                  bt_partial_reduction b)
{
    if (kind == BT_REDUCE_SUM) {
        a.value += b.value;
        return a;
    }
    if (a.index < 0 || b.index < 0)
        return a.index < 0 ? b : a;
    if (a.value == b.value || (isnan(a.value) && isnan(b.value)))
        return a.index < b.index ? a : b;
    return a.value > b.value || isnan(a.value) ? a : b;
}

BT_INLINE void bt_reduce_store(const bt_reduce_args *args, int64_t at, bt_partial_reduction result)
{
    if (bt_element_is_real(args->y_type))
        bt_store_real(args->y, args->y_type, at, (float)result.value);
    else
        bt_store_integer(args->y, args->y_type, at,
                         args->kind == BT_REDUCE_ARGMAX ? result.index : (int64_t)result.value);
}

/* A long reduction with few results is cut into parts, so that it fills a GPU. */
BT_INLINE int64_t bt_reduce_parts(const bt_reduce_args *args)
{
    int64_t by_length = bt_ceil_div(args->length, args->inner > 1 ? 128 : 4096);
    int64_t by_results =
        bt_ceil_div(args->inner > 1 ? 1 << 16 : 1 << 10, args->outer * args->inner);
    return by_length < by_results ? by_length : by_results;
}

BT_INLINE size_t bt_reduce_workspace(const bt_reduce_args *args, bt_target target)
{
    int64_t parts = target == BT_TARGET_CUDA ? bt_reduce_parts(args) : 1;
    return parts > 1 ? (size_t)(args->outer * parts * args->inner) * sizeof(bt_partial_reduction)
                     : 0;
}

#endif
