/* NF4 (Dettmers et al., QLoRA): blocks of 64 numbers, each a 4-bit index into quantiles of the
 * normal distribution, that share their greatest magnitude as an fp32 scale. A tensor's codes come
 * first, with the earlier number in a byte's high four bits, and then its scales. */
#ifndef BT_KERNELS_NF4_H
#define BT_KERNELS_NF4_H

#include "kernels/launch.h"

enum { BT_NF4_BLOCK = 64, BT_NF4_BLOCK_WORDS = 9, BT_NF4_LEVELS = 16 };

#define BT_NF4_QUANTILES                                                                           \
    {                                                                                              \
        -0x1p+0f, -0x1.647362p-1f, -0x1.0cd66p-1f, -0x1.94654p-2f, -0x1.23449ap-2f,                \
            -0x1.7a6a7ep-3f, -0x1.74f0e2p-4f, 0, 0x1.45f5fep-4f, 0x1.4995c6p-3f, 0x1.f809bap-3f,   \
            0x1.5a0674p-2f, 0x1.c3497p-2f, 0x1.200f56p-1f, 0x1.722766p-1f, 0x1p+0f                 \
    }

typedef struct {
    bt_real type;
    int64_t blocks;
    const uint8_t *packed;
    void *y;
} bt_nf4_unpack_args;

/* On the host. Each number gets the nearest quantile. */
void bt_nf4_pack(const float *numbers, int64_t blocks, uint8_t *packed);

/* Replaces the numbers by what packing and unpacking makes of them. */
void bt_nf4_round(float *numbers, int64_t blocks);

#endif
