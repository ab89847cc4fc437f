/* A register of floats, as wide as the instruction set allows, and its way to and from memory. */
#ifndef BT_KERNELS_CPU_VECTOR_H
#define BT_KERNELS_CPU_VECTOR_H

#include <string.h>

#include "kernels/cpu/isa.h"

/* EACH_PAIR(f) lists f(i) for half as many i as there are lanes. */
#if defined(__AVX512F__)
enum { LANES = 16 };
#define EACH_PAIR(f) f(0), f(1), f(2), f(3), f(4), f(5), f(6), f(7)
#elif defined(__AVX2__)
enum { LANES = 8 };
#define EACH_PAIR(f) f(0), f(1), f(2), f(3)
#else
enum { LANES = 4 };
#define EACH_PAIR(f) f(0), f(1)
#endif

#define INLINE static inline __attribute__((always_inline))

typedef float vector __attribute__((vector_size(4 * LANES)));
typedef int32_t integers __attribute__((vector_size(4 * LANES))); /* comparisons give 0 or -1 */
typedef uint32_t words __attribute__((vector_size(4 * LANES)));
typedef uint16_t halves __attribute__((vector_size(2 * LANES)));

INLINE vector splat(float x)
{
    return x - (vector){0};
}

INLINE vector choose(integers condition, vector yes, vector no)
{
    return (vector)((condition & (integers)yes) | (~condition & (integers)no));
}

INLINE vector only(integers condition, vector x)
{
    return (vector)(condition & (integers)x);
}

INLINE vector maximum(vector a, vector b)
{
    return choose(a > b, a, b);
}

#if defined(__clang__) || __GNUC__ >= 12
#define SHUFFLE(a, b, pair) __builtin_shufflevector(a, b, EACH_PAIR(pair))
#else
#define SHUFFLE(a, b, pair) __builtin_shuffle(a, b, (integers){EACH_PAIR(pair)})
#endif
#define IN_ORDER(i) 2 * (i), 2 * (i) + 1
#define ZIP_LOW(i) (i), LANES + (i)
#define ZIP_HIGH(i) LANES / 2 + (i), LANES / 2 + LANES + (i)
#define EVENS(i) 4 * (i), 4 * (i) + 2
#define ODDS(i) 4 * (i) + 1, 4 * (i) + 3

INLINE integers lane_numbers(void)
{
    return (integers){EACH_PAIR(IN_ORDER)};
}

/* The lanes of a vector at `index` that lie before `end`. */
INLINE integers lanes_before(int64_t index, int64_t end)
{
    return lane_numbers() < (int32_t)lesser(end - index, LANES);
}

INLINE float sum_of_lanes(vector x)
{
    for (int count = LANES; count > 1; count /= 2)
        x = SHUFFLE(x, x, EVENS) + SHUFFLE(x, x, ODDS);
    return x[0];
}

INLINE float maximum_of_lanes(vector x)
{
    for (int count = LANES; count > 1; count /= 2)
        x = maximum(SHUFFLE(x, x, EVENS), SHUFFLE(x, x, ODDS));
    return x[0];
}

INLINE void transpose(vector rows[LANES])
{
#pragma GCC unroll 4
    for (int count = LANES; count > 1; count /= 2) {
        vector zipped[LANES];
#pragma GCC unroll 8
        for (int i = 0; i < LANES / 2; i++) {
            zipped[2 * i] = SHUFFLE(rows[i], rows[LANES / 2 + i], ZIP_LOW);
            zipped[2 * i + 1] = SHUFFLE(rows[i], rows[LANES / 2 + i], ZIP_HIGH);
        }
#pragma GCC unroll 16
        for (int i = 0; i < LANES; i++)
            rows[i] = zipped[i];
    }
}

typedef float unaligned_vector __attribute__((vector_size(4 * LANES), aligned(4)));

/* A whole vector of floats, for padded buffers. */
INLINE vector get(const float *from)
{
    return *(const unaligned_vector *)from;
}

INLINE void put(float *to, vector x)
{
    *(unaligned_vector *)to = x;
}

/* An array of either real type. */
typedef struct {
    char *data;
    bt_real type;
} reals;

INLINE reals reals_at(const void *data, bt_real type, int64_t index)
{
    return (reals){data ? (char *)data + index * (int64_t)bt_real_bytes(type) : NULL, type};
}

INLINE reals floats(const float *data)
{
    return (reals){(char *)data, BT_REAL_F32};
}

INLINE reals skip(reals x, int64_t count)
{
    return (reals){x.data + count * (int64_t)bt_real_bytes(x.type), x.type};
}

INLINE vector load_whole(reals x)
{
    if (x.type == BT_REAL_F32)
        return get((const float *)x.data);
    halves narrow;
    memcpy(&narrow, x.data, sizeof narrow);
    return (vector)(__builtin_convertvector(narrow, words) << 16);
}

INLINE void store_whole(reals y, vector x)
{
    if (y.type == BT_REAL_F32) {
        put((float *)y.data, x);
        return;
    }
    const words bits = (words)x, nearest_even = bits + 0x7fff + (bits >> 16 & 1);
    const integers is_nan = (integers)(bits & 0x7fffffff) > 0x7f800000;
    const words rounded = (words)choose(is_nan, (vector)(bits | 0x400000), (vector)nearest_even);
    const halves narrow = __builtin_convertvector(rounded >> 16, halves);
    memcpy(y.data, &narrow, sizeof narrow);
}

__attribute__((noinline, unused)) static vector load_part(reals x, int64_t count)
{
    vector padded = {0};
    if (count > 0)
        memcpy(&padded, x.data, count * bt_real_bytes(x.type));
    return load_whole((reals){(char *)&padded, x.type});
}

__attribute__((noinline, unused)) static void store_part(reals y, int64_t count, vector x)
{
    vector padded;
    store_whole((reals){(char *)&padded, y.type}, x);
    if (count > 0)
        memcpy(y.data, &padded, count * bt_real_bytes(y.type));
}

/* The elements from `index` on. Those from `end` on are not touched, and read as zero. */
INLINE vector load(reals x, int64_t index, int64_t end)
{
    if (__builtin_expect(index + LANES <= end, 1))
        return load_whole(skip(x, index));
    return load_part(skip(x, index), end - index);
}

INLINE void store(reals y, int64_t index, int64_t end, vector x)
{
    if (__builtin_expect(index + LANES <= end, 1))
        store_whole(skip(y, index), x);
    else
        store_part(skip(y, index), end - index, x);
}

/* x plus the elements of an array that may be absent. */
INLINE vector plus(vector x, reals addend, int64_t index, int64_t end)
{
    return addend.data ? x + load(addend, index, end) : x;
}

#endif
