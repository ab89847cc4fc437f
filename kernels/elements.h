/* Single elements of any type, read and written as a float or as an integer. */
#ifndef BT_KERNELS_ELEMENTS_H
#define BT_KERNELS_ELEMENTS_H

#include <math.h>
#include <string.h>

#include "kernels/launch.h"

typedef enum {
    BT_ELEMENT_F32,
    BT_ELEMENT_BF16,
    BT_ELEMENT_F16,
    BT_ELEMENT_I32,
    BT_ELEMENT_I64,
    BT_ELEMENT_BOOL, /* a byte that is 0 or 1 */
} bt_element;

BT_INLINE bool bt_element_is_real(bt_element type)
{
    return type <= BT_ELEMENT_F16;
}

/* Both narrowings round to the nearest, ties to even. */
BT_INLINE uint16_t bt_to_bf16(float x)
{
    uint32_t bits = bt_float_bits(x);
    return (uint16_t)(isnan(x) ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}

BT_INLINE uint16_t bt_to_f16(float x)
{
    uint32_t sign = bt_float_bits(x) >> 16 & 0x8000, size = bt_float_bits(x) & 0x7fffffff;
    if (size >= 0x47800000) /* 2^16 */
        return (uint16_t)(sign | (isnan(x) ? 0x7e00 : 0x7c00));
    if (size < 0x38800000) /* 2^-14: next to 0.5, an fp32 has the spacing of f16's subnormals */
        return (uint16_t)(sign | (bt_float_bits(bt_bits_float(size) + 0.5f) - bt_float_bits(0.5f)));
    return (uint16_t)(sign | (size - (112u << 23) + 0xfff + (size >> 13 & 1)) >> 13);
}

BT_INLINE float bt_from_f16(uint16_t half)
{
    uint32_t sign = (uint32_t)(half & 0x8000) << 16, size = half & 0x7fffu;
    if (size < 0x400)
        return bt_bits_float(sign | bt_float_bits((float)size / (1 << 24)));
    return bt_bits_float(sign | ((size << 13) + ((size >= 0x7c00 ? 224u : 112u) << 23)));
}

BT_INLINE int64_t bt_load_integer(const void *array, bt_element type, int64_t index)
{
    if (type == BT_ELEMENT_I32)
        return ((const int32_t *)array)[index];
    return type == BT_ELEMENT_I64 ? ((const int64_t *)array)[index]
                                  : ((const uint8_t *)array)[index];
}

BT_INLINE float bt_load_real(const void *array, bt_element type, int64_t index)
{
    if (type == BT_ELEMENT_F32)
        return ((const float *)array)[index];
    if (type == BT_ELEMENT_BF16)
        return bt_bits_float((uint32_t)((const uint16_t *)array)[index] << 16);
    if (type == BT_ELEMENT_F16)
        return bt_from_f16(((const uint16_t *)array)[index]);
    return (float)bt_load_integer(array, type, index);
}

BT_INLINE bt_element bt_element_of_real(bt_real type)
{
    return type == BT_REAL_F32 ? BT_ELEMENT_F32 : BT_ELEMENT_BF16;
}

/* A 32-bit integer wraps. */
BT_INLINE void bt_store_integer(void *array, bt_element type, int64_t index, int64_t x)
{
    if (type == BT_ELEMENT_I32)
        ((uint32_t *)array)[index] = (uint32_t)x;
    else if (type == BT_ELEMENT_I64)
        ((int64_t *)array)[index] = x;
    else
        ((uint8_t *)array)[index] = x != 0;
}

/* An integer drops the fraction. One that 64 bits cannot hold is 0. */
BT_INLINE void bt_store_real(void *array, bt_element type, int64_t index, float x)
{
    if (type == BT_ELEMENT_F32)
        ((float *)array)[index] = x;
    else if (type == BT_ELEMENT_BF16)
        ((uint16_t *)array)[index] = bt_to_bf16(x);
    else if (type == BT_ELEMENT_F16)
        ((uint16_t *)array)[index] = bt_to_f16(x);
    else if (type == BT_ELEMENT_BOOL)
        ((uint8_t *)array)[index] = x != 0;
    else
        bt_store_integer(array, type, index, fabsf(x) < 9.2e18f ? (int64_t)x : 0);
}

#endif
