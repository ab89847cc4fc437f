#include "kernels/mxfp4.h"

#include <math.h>

static uint8_t nearest_code(float x)
{
    const float size = fabsf(x);
    const int magnitude = (size > 0.25f) + (size >= 0.75f) + (size > 1.25f) + (size >= 1.75f) +
                          (size > 2.5f) + (size >= 3.5f) + (size > 5.0f);
    return (uint8_t)(magnitude | bt_float_bits(x) >> 31 << 3);
}

/* Returns the squared error. */
static double pack_block(const float *numbers, uint8_t exponent, uint8_t *codes)
{
    const float scale = bt_mxfp4_scale(exponent), inverse = 1 / scale;
    double error = 0;
    for (int i = 0; i < BT_MXFP4_BLOCK; i++) {
        const uint8_t code = nearest_code(numbers[i] * inverse);
        const double difference = numbers[i] - bt_mxfp4_number(code) * scale;
        error += difference * difference;
        codes[i / 2] = i % 2 ? (uint8_t)(codes[i / 2] | code << 4) : code;
    }
    return error;
}

static uint8_t least_exponent(const float *numbers)
{
    uint32_t greatest = 0;
    for (int i = 0; i < BT_MXFP4_BLOCK; i++) {
        const uint32_t exponent = bt_float_bits(numbers[i]) >> 23 & 0xff;
        greatest = exponent > greatest ? exponent : greatest;
    }
    return (uint8_t)(greatest == 0xff ? BT_MXFP4_NAN : greatest < 2 ? 0 : greatest - 2);
}

void bt_mxfp4_pack(const float *numbers, int64_t blocks, uint8_t *codes, uint8_t *exponents)
{
#pragma omp parallel for
    for (int64_t block = 0; block < blocks; block++) {
        const float *from = numbers + block * BT_MXFP4_BLOCK;
        uint8_t *to = codes + block * BT_MXFP4_BLOCK_BYTES, coarser[BT_MXFP4_BLOCK_BYTES];
        uint8_t exponent = least_exponent(from);
        const double error = pack_block(from, exponent, to);
        if (error > 0 && pack_block(from, exponent + 1, coarser) < error) {
            memcpy(to, coarser, sizeof coarser);
            exponent++;
        }
        exponents[block] = exponent;
    }
}

void bt_mxfp4_unpack(const uint8_t *codes, const uint8_t *exponents, int64_t blocks, float *numbers)
{
#pragma omp parallel for
    for (int64_t block = 0; block < blocks; block++) {
        const float scale = bt_mxfp4_scale(exponents[block]);
        for (int64_t i = block * BT_MXFP4_BLOCK; i < (block + 1) * BT_MXFP4_BLOCK; i++)
            numbers[i] = bt_mxfp4_number(codes[i / 2] >> i % 2 * 4) * scale;
    }
}
