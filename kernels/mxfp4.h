/* MXFP4: blocks of 32 numbers, each a 4-bit E2M1 code, that share a scale of 2^(exponent - 127).
 * A byte's low four bits hold the earlier number. An exponent of 255 makes its block NaN. */
#ifndef BT_KERNELS_MXFP4_H
#define BT_KERNELS_MXFP4_H

#include "kernels/launch.h"

enum { BT_MXFP4_BLOCK = 32, BT_MXFP4_BLOCK_BYTES = 16, BT_MXFP4_NAN = 255 };

BT_INLINE float bt_mxfp4_scale(uint8_t exponent)
{
    return bt_bits_float(exponent == BT_MXFP4_NAN ? 0x7fc00000u
                         : exponent == 0          ? 1u << 22
                                                  : (uint32_t)exponent << 23);
}

/* Codes 0 to 7 are 0, 0.5, 1, 1.5, 2, 3, 4 and 6, and the next bit is the sign. */
BT_INLINE float bt_mxfp4_number(uint32_t code)
{
    const uint32_t magnitude = code & 7;
    const uint32_t bits = magnitude < 2 ? magnitude * (126u << 23) : (magnitude + 252) << 22;
    return bt_bits_float(bits | (code & 8) << 28);
}

/* On the host. A block gets the scale that puts its greatest magnitude in [4, 8), or the next if
 * that leaves less squared error, and ties go to the even code. So packing what was unpacked
 * changes no number. */
void bt_mxfp4_pack(const float *numbers, int64_t blocks, uint8_t *codes, uint8_t *exponents);
void bt_mxfp4_unpack(const uint8_t *codes, const uint8_t *exponents, int64_t blocks,
                     float *numbers);

#endif
