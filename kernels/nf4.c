#include "kernels/nf4.h"

#include <math.h>
#include <string.h>

static const float quantiles[BT_NF4_LEVELS] = BT_NF4_QUANTILES;

/* Returns the scale, which is not finite if any number is not. */
static float encode_block(const float *numbers, uint8_t codes[BT_NF4_BLOCK])
{
    float scale = 0;
    for (int i = 0; i < BT_NF4_BLOCK; i++)
        scale = fabsf(numbers[i]) > scale || isnan(numbers[i]) ? fabsf(numbers[i]) : scale;
    const float inverse = 1 / fmaxf(scale, 1e-38f);
    memset(codes, 0, BT_NF4_BLOCK);
    for (int level = 1; level < BT_NF4_LEVELS; level++) {
        const float bound = (quantiles[level - 1] + quantiles[level]) / 2;
#pragma omp simd
        for (int i = 0; i < BT_NF4_BLOCK; i++)
            codes[i] += numbers[i] * inverse > bound;
    }
    return scale;
}

void bt_nf4_pack(const float *numbers, int64_t blocks, uint8_t *packed)
{
#pragma omp parallel for if (blocks > 4096)
    for (int64_t block = 0; block < blocks; block++) {
        uint8_t codes[BT_NF4_BLOCK];
        const float scale = encode_block(numbers + block * BT_NF4_BLOCK, codes);
        for (int i = 0; i < BT_NF4_BLOCK; i += 2)
            packed[(block * BT_NF4_BLOCK + i) / 2] = (uint8_t)(codes[i] << 4 | codes[i + 1]);
        memcpy(packed + blocks * BT_NF4_BLOCK / 2 + block * (int64_t)sizeof scale, &scale,
               sizeof scale);
    }
}

void bt_nf4_round(float *numbers, int64_t blocks)
{
#pragma omp parallel for if (blocks > 4096)
    for (int64_t block = 0; block < blocks; block++) {
        uint8_t codes[BT_NF4_BLOCK];
        float *own = numbers + block * BT_NF4_BLOCK;
        const float scale = encode_block(own, codes);
        for (int i = 0; i < BT_NF4_BLOCK; i++)
            own[i] = quantiles[codes[i]] * scale;
    }
}
