/* The element-wise functions, from arithmetic alone: MLIR would call libm a lane at a time, or need
 * CUDA's libdevice. Each is within a few units of fp32's last place. */
#include "codegen/mlir/writer.h"

/* Adding it leaves a number's nearest integer in the low bits. */
#define ROUNDER 0x1.8p23

static bt_ssa arithmetic(bt_writer *w, const char *name, bt_ssa a, bt_ssa b)
{
    return bt_define(w, "arith.%s $, $ fastmath<contract> : !real", name, a, b);
}

static bt_ssa with_number(bt_writer *w, const char *name, bt_ssa a, double number)
{
    return arithmetic(w, name, a, bt_real_number(w, number));
}

/* a * factor + term. */
static bt_ssa affine(bt_writer *w, bt_ssa a, double factor, double term)
{
    return with_number(w, "addf", with_number(w, "mulf", a, factor), term);
}

static bt_ssa unary(bt_writer *w, const char *name, bt_ssa x)
{
    return bt_define(w, "%s $ : !real", name, x);
}

static bt_ssa compare(bt_writer *w, const char *relation, bt_ssa a, bt_ssa b)
{
    return bt_define(w, "arith.cmpf %s, $, $ : !real", relation, a, b);
}

static bt_ssa is(bt_writer *w, bt_ssa x, const char *relation, double number)
{
    return compare(w, relation, x, bt_real_number(w, number));
}

static bt_ssa choose(bt_writer *w, bt_ssa mask, bt_ssa a, bt_ssa b)
{
    return bt_define(w, "arith.select $, $, $ : !mask, !real", mask, a, b);
}

static bt_ssa as_number(bt_writer *w, bt_ssa mask)
{
    bt_ssa one = bt_real_number(w, 1);
    return choose(w, mask, one, bt_real_number(w, 0));
}

static bt_ssa on_bits(bt_writer *w, const char *name, bt_ssa a, int32_t number)
{
    bt_ssa b = bt_define(w, "arith.constant dense<%d> : !bits", number);
    return bt_define(w, "arith.%s $, $ : !bits", name, a, b);
}

static bt_ssa bits_of(bt_writer *w, bt_ssa x)
{
    return bt_define(w, "arith.bitcast $ : !real to !bits", x);
}

static bt_ssa real_of(bt_writer *w, bt_ssa bits)
{
    return bt_define(w, "arith.bitcast $ : !bits to !real", bits);
}

#define POLYNOMIAL(w, x, ...)                                                                      \
    polynomial((w), (x), (const double[]){__VA_ARGS__}, BT_COUNT(((const double[]){__VA_ARGS__})))

/* The constant term comes first. */
static bt_ssa polynomial(bt_writer *w, bt_ssa x, const double *coefficients, size_t count)
{
    bt_ssa sum = bt_real_number(w, coefficients[--count]);
    while (count-- > 0)
        sum = with_number(w, "addf", arithmetic(w, "mulf", sum, x), coefficients[count]);
    return sum;
}

/* An instruction of a GPU's special function unit, on each lane. */
static bt_ssa special(bt_writer *w, const char *name, bt_ssa x)
{
    bt_ssa y = x;
    for (int lane = 0; lane < w->tiling.lanes; lane++) {
        bt_ssa one = bt_define(w, "vector.extract $[%d] : f32 from !real", x, lane);
        one = bt_define(w, "llvm.call_intrinsic \"llvm.nvvm.%s.approx.ftz.f\"($) : (f32) -> f32",
                        name, one);
        y = bt_define(w, "vector.insert $, $[%d] : f32 into !real", one, y, lane);
    }
    return y;
}

static bt_ssa reciprocal(bt_writer *w, bt_ssa x)
{
    return w->gpu ? special(w, "rcp", x) : arithmetic(w, "divf", bt_real_number(w, 1), x);
}

static bt_ssa power_of_two(bt_writer *w, bt_ssa exponent)
{
    return real_of(w, on_bits(w, "shli", on_bits(w, "addi", exponent, 127), 23));
}

/* Of x * factor. On the CPU it is 2^n e^r, with 2^n in two halves, so that it may overflow. */
static bt_ssa exponential(bt_writer *w, bt_ssa x, double factor)
{
    if (w->gpu)
        return special(w, "ex2", with_number(w, "mulf", x, factor * M_LOG2E));
    const double ln2_high = 0x1.62ep-1; /* short enough for its multiples to be exact */
    x = with_number(w, "mulf", x, factor);
    x = with_number(w, "minimumf", with_number(w, "maximumf", x, -104), 89);
    bt_ssa shifted = affine(w, x, M_LOG2E, ROUNDER), n = with_number(w, "subf", shifted, ROUNDER);
    bt_ssa r = arithmetic(w, "subf", x, with_number(w, "mulf", n, ln2_high));
    r = arithmetic(w, "subf", r, with_number(w, "mulf", n, M_LN2 - ln2_high));
    bt_ssa y = POLYNOMIAL(w, r, 1, 1, 1. / 2, 1. / 6, 1. / 24, 1. / 120, 1. / 720, 1. / 5040);
    bt_ssa whole = on_bits(w, "subi", bits_of(w, shifted), (int32_t)bt_float_bits((float)ROUNDER));
    bt_ssa half = on_bits(w, "shrsi", whole, 1);
    y = arithmetic(w, "mulf", y, power_of_two(w, half));
    return arithmetic(w, "mulf", y,
                      power_of_two(w, bt_define(w, "arith.subi $, $ : !bits", whole, half)));
}

/* x is 2^n m with m near 1, and log m is 2 atanh((m - 1) / (m + 1)). */
static bt_ssa logarithm(bt_writer *w, bt_ssa x)
{
    const int32_t root_half = (int32_t)bt_float_bits((float)M_SQRT1_2);
    bt_ssa tiny = is(w, x, "olt", 0x1p-126);
    bt_ssa normal = choose(w, tiny, with_number(w, "mulf", x, 0x1p24), x);
    bt_ssa bits = on_bits(w, "subi", bits_of(w, normal), root_half);
    bt_ssa m = real_of(w, on_bits(w, "addi", on_bits(w, "andi", bits, (1 << 23) - 1), root_half));
    bt_ssa n = bt_define(w, "arith.sitofp $ : !bits to !real", on_bits(w, "shrsi", bits, 23));
    n = choose(w, tiny, with_number(w, "subf", n, 24), n);
    bt_ssa s = reciprocal(w, with_number(w, "addf", m, 1));
    s = arithmetic(w, "mulf", with_number(w, "subf", m, 1), s);
    bt_ssa y = POLYNOMIAL(w, arithmetic(w, "mulf", s, s), 2, 2. / 3, 2. / 5, 2. / 7, 2. / 9);
    y = arithmetic(w, "mulf", y, s);
    y = arithmetic(w, "addf", y, with_number(w, "mulf", n, M_LN2));
    y = choose(w, is(w, x, "oeq", INFINITY), x, y);
    bt_ssa outside = is(w, x, "oeq", 0), lowest = bt_real_number(w, -INFINITY);
    outside = choose(w, outside, lowest, bt_real_number(w, NAN));
    return choose(w, is(w, x, "ogt", 0), y, outside);
}

/* An odd function: x times its series below the limit, where the other form would cancel. */
static bt_ssa near_zero(bt_writer *w, bt_ssa x, double limit, bt_ssa series, bt_ssa otherwise)
{
    bt_ssa small = is(w, unary(w, "math.absf", x), "olt", limit);
    return choose(w, small, arithmetic(w, "mulf", x, series), otherwise);
}

static bt_ssa sigmoid(bt_writer *w, bt_ssa x, double factor)
{
    return reciprocal(w, with_number(w, "addf", exponential(w, x, -factor), 1));
}

static bt_ssa hyperbolic_tangent(bt_writer *w, bt_ssa x)
{
    bt_ssa series =
        POLYNOMIAL(w, arithmetic(w, "mulf", x, x), 1, -1. / 3, 2. / 15, -17. / 315, 62. / 2835);
    return near_zero(w, x, 0.3, series, affine(w, sigmoid(w, x, 2), 2, -1));
}

/* Away from zero, formula 7.1.26 of Abramowitz and Stegun. */
static bt_ssa error_function(bt_writer *w, bt_ssa x)
{
    const double c = M_2_SQRTPI;
    bt_ssa square = arithmetic(w, "mulf", x, x);
    bt_ssa series = POLYNOMIAL(w, square, c, -c / 3, c / 10, -c / 42, c / 216, -c / 1320);
    bt_ssa t = reciprocal(w, affine(w, unary(w, "math.absf", x), 0.3275911, 1));
    bt_ssa tail =
        POLYNOMIAL(w, t, 0, 0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429);
    bt_ssa size = affine(w, arithmetic(w, "mulf", tail, exponential(w, square, -1)), -1, 1);
    return near_zero(w, x, 0.5, series, bt_define(w, "math.copysign $, $ : !real", size, x));
}

static bt_ssa in_double(bt_writer *w, const char *name, bt_ssa a, double number)
{
    bt_ssa b =
        bt_define(w, "arith.constant dense<%.17e> : vector<%dxf64>", number, w->tiling.lanes);
    return bt_define(w, "arith.%s $, $ : vector<%dxf64>", name, a, b, w->tiling.lanes);
}

/* sin(x + pi * shift). Half turns are taken off in double precision, which holds up to 10^9. */
static bt_ssa sine(bt_writer *w, bt_ssa x, double shift)
{
    const int lanes = w->tiling.lanes;
    bt_ssa turns = bt_define(w, "arith.extf $ : !real to vector<%dxf64>", x, lanes);
    turns = in_double(w, "addf", in_double(w, "mulf", turns, M_1_PI), shift);
    bt_ssa shifted = in_double(w, "addf", turns, 0x1.8p52);
    bt_ssa r = bt_define(w, "arith.subf $, $ : vector<%dxf64>", turns,
                         in_double(w, "subf", shifted, 0x1.8p52), lanes);
    r = bt_define(w, "arith.truncf $ : vector<%dxf64> to !real", in_double(w, "mulf", r, M_PI),
                  lanes);
    bt_ssa y = POLYNOMIAL(w, arithmetic(w, "mulf", r, r), 1, -1. / 6, 1. / 120, -1. / 5040,
                          1. / 362880, -1. / 39916800, 1. / 6227020800);
    y = bits_of(w, arithmetic(w, "mulf", y, r));
    bt_ssa odd =
        bt_define(w, "arith.bitcast $ : vector<%dxf64> to vector<%dxi64>", shifted, lanes, lanes);
    odd = on_bits(w, "shli", bt_define(w, "arith.trunci $ : vector<%dxi64> to !bits", odd, lanes),
                  31);
    return real_of(w, bt_define(w, "arith.xori $, $ : !bits", y, odd));
}

static bt_ssa sign(bt_writer *w, bt_ssa x)
{
    bt_ssa positive = as_number(w, is(w, x, "ogt", 0));
    return arithmetic(w, "subf", positive, as_number(w, is(w, x, "olt", 0)));
}

bt_ssa bt_write_function(bt_writer *w, bt_function function, bt_ssa a, bt_ssa b, bt_ssa c)
{
    /* clang-format off */
    switch (function) {
    case BT_FUNCTION_ADD:        return arithmetic(w, "addf", a, b);
    case BT_FUNCTION_SUBTRACT:   return arithmetic(w, "subf", a, b);
    case BT_FUNCTION_MULTIPLY:   return arithmetic(w, "mulf", a, b);
    case BT_FUNCTION_DIVIDE:     return arithmetic(w, "divf", a, b);
    case BT_FUNCTION_MAXIMUM:    return arithmetic(w, "maximumf", a, b);
    case BT_FUNCTION_MINIMUM:    return arithmetic(w, "minimumf", a, b);
    case BT_FUNCTION_LESS:       return as_number(w, compare(w, "olt", a, b));
    case BT_FUNCTION_LESS_EQUAL: return as_number(w, compare(w, "ole", a, b));
    case BT_FUNCTION_EQUAL:      return as_number(w, compare(w, "oeq", a, b));
    case BT_FUNCTION_SELECT:     return choose(w, is(w, a, "une", 0), b, c);
    case BT_FUNCTION_ABS:        return unary(w, "math.absf", a);
    case BT_FUNCTION_SIGN:       return sign(w, a);
    case BT_FUNCTION_EXP:        return exponential(w, a, 1);
    case BT_FUNCTION_LOG:        return logarithm(w, a);
    case BT_FUNCTION_SQRT:       return unary(w, "math.sqrt", a);
    case BT_FUNCTION_RSQRT:      return reciprocal(w, unary(w, "math.sqrt", a));
    case BT_FUNCTION_TANH:       return hyperbolic_tangent(w, a);
    case BT_FUNCTION_SIGMOID:    return sigmoid(w, a, 1);
    case BT_FUNCTION_ERF:        return error_function(w, a);
    case BT_FUNCTION_SIN:        return sine(w, a, 0);
    case BT_FUNCTION_COS:        return sine(w, a, 0.5);
    case BT_FUNCTION_FLOOR:      return unary(w, "math.floor", a);
    default:                     return a;
    }
    /* clang-format on */
}
