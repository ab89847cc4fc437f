/* Elementary functions of vectors, within about 2e-7. A NaN argument gives NaN. */
#ifndef BT_KERNELS_CPU_FUNCTIONS_H
#define BT_KERNELS_CPU_FUNCTIONS_H

#include <math.h>

#include "kernels/cpu/vector.h"

/* The coefficients run from the highest power down. */
#define POLYNOMIAL(x, ...)                                                                         \
    horner(x, (const float[]){__VA_ARGS__}, sizeof((const float[]){__VA_ARGS__}) / sizeof(float))

INLINE vector horner(vector x, const float *coefficients, int count)
{
    vector y = splat(coefficients[0]);
#pragma GCC unroll 16
    for (int i = 1; i < count; i++)
        y = y * x + coefficients[i];
    return y;
}

/* Adding this rounds a small number to a whole one, which then stands in the low bits. */
#define ROUNDER 0x1.8p23f

INLINE vector square_root(vector x)
{
    vector root;
#pragma omp simd
    for (int i = 0; i < LANES; i++)
        ((float *)&root)[i] = sqrtf(((float *)&x)[i]);
    return root;
}

/* Gives 0 below -87, where a subnormal result would slow what follows. */
INLINE vector exponential(vector x)
{
    const vector shifted = x * (float)M_LOG2E + ROUNDER, n = shifted - ROUNDER;
    const vector r = x - n * 0x1.63p-1f - n * (float)(M_LN2 - 0x1.63p-1);
    const vector y = POLYNOMIAL(r, 1.f / 5040, 1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, .5f, 1, 1);
    const vector power_of_two = (vector)(((words)shifted + 127) << 23);
    return choose(x > 88.5f, splat(INFINITY), only(~(x < -87.f), y * power_of_two));
}

/* For positive, normal numbers. */
INLINE vector logarithm(vector x)
{
    const integers exponent = ((integers)x - (integers)splat((float)M_SQRT1_2)) >> 23;
    const vector mantissa = (vector)((words)x - ((words)exponent << 23));
    const vector s = (mantissa - 1) / (mantissa + 1);
    return __builtin_convertvector(exponent, vector) * (float)M_LN2 +
           s * POLYNOMIAL(s * s, 2.f / 9, 2.f / 7, 2.f / 5, 2.f / 3, 2);
}

INLINE vector sigmoid(vector x)
{
    return 1 / (1 + exponential(-x));
}

/* Near 0 a series keeps the relative accuracy that 1 - 2 / (1 + e^2x) would lose. */
INLINE vector hyperbolic_tangent(vector x)
{
    const vector series = x * POLYNOMIAL(x * x, 21844.f / 6081075, -1382.f / 155925, 62.f / 2835,
                                         -17.f / 315, 2.f / 15, -1.f / 3, 1);
    return choose(x * x < .2f, series, 1 - 2 / (1 + exponential(2 * x)));
}

/* A soft cap on scores or logits, or nothing with a cap of 0. */
INLINE vector soft_capped(vector scores, float cap)
{
    return cap > 0 ? cap * hyperbolic_tangent(scores / cap) : scores;
}

/* The standard normal distribution function, given bell = exp(-x^2 / 2). The polynomial is a
 * least-squares fit of erfc(z) exp(z^2) / 2t, with t = 1 / (1 + z / 2), for z up to 10. */
INLINE vector normal_distribution(vector x, vector bell)
{
    const vector t = 1 / (1 + (vector)((words)x & 0x7fffffff) * (float)(M_SQRT1_2 / 2));
    const vector tail =
        bell * t *
        POLYNOMIAL(t, 0.00361744128f, -0.0491939038f, 0.188206464f, -0.303907514f, 0.187942594f,
                   -0.0386190973f, 0.109665908f, 0.119880341f, 0.141373143f, 0.141034558f);
    return choose(x < 0, tail, 1 - tail);
}

typedef struct {
    vector cosine, sine;
} rotation;

/* Of an angle counted in whole turns, which should be small to be precise. */
INLINE rotation rotation_by(vector turns)
{
    const vector shifted = turns * 4 + ROUNDER;
    const vector r = (turns * 4 - (shifted - ROUNDER)) * (float)M_PI_2;
    const vector sine = r * POLYNOMIAL(r * r, 1.f / 362880, -1.f / 5040, 1.f / 120, -1.f / 6, 1);
    const vector cosine = POLYNOMIAL(r * r, 1.f / 40320, -1.f / 720, 1.f / 24, -.5f, 1);
    const words quarter = (words)shifted;
    const integers odd = (quarter & 1) != 0;
    return (rotation){(vector)((words)choose(odd, sine, cosine) ^ ((quarter + 1) & 2) << 30),
                      (vector)((words)choose(odd, cosine, sine) ^ (quarter & 2) << 30)};
}

/* bt_random_bits(), with the halves of a key for each element. */
INLINE words random_bits(words key_low, words key_high, words elements)
{
    words x = key_low + elements * 0x9e3779b9u;
    x = (x ^ (x >> 16)) * 0x7feb352du;
    x = (x ^ (x >> 15) ^ key_high) * 0x846ca68bu;
    return x ^ (x >> 16);
}

INLINE vector dropout_factors(float rate, words key_low, words key_high, words elements)
{
    return only(random_bits(key_low, key_high, elements) >= bt_dropout_threshold(rate),
                splat(1 / (1 - rate)));
}

#endif
