/* An fp32 master weight, stored exactly as its bf16 compute copy and a remainder.
 *
 * The remainder has the master's low 16 bits, and a 17th that tells whether the compute copy was
 * rounded up. The low bits alone cannot tell: ties round to even, so an even bf16 number stands for
 * 65,537 masters. */
#ifndef BT_KERNELS_SPLIT_MASTER_H
#define BT_KERNELS_SPLIT_MASTER_H

#include "kernels/launch.h"

enum { BT_REMAINDER_BLOCK = 256 };

typedef struct {
    uint16_t low[BT_REMAINDER_BLOCK];
    uint8_t rounded_up[BT_REMAINDER_BLOCK / 8]; /* element i has bit i % 8 of byte i / 8 */
} bt_remainder;

enum { BT_REMAINDER_WORDS = sizeof(bt_remainder) / sizeof(int32_t) };

/* join_master writes `master`, and split_master writes the other two. */
typedef struct {
    int64_t count; /* a multiple of BT_REMAINDER_BLOCK */
    float *master;
    uint16_t *compute_copy;
    bt_remainder *remainder;
} bt_split_master_args, bt_join_master_args;

/* master = master * (1 - *lr * decay) - *lr * direction, in one pass. The new arrays may be the
 * old.
 */
typedef struct {
    int64_t count;
    const uint16_t *compute_copy, *direction; /* bf16 */
    const bt_remainder *remainder;
    const float *lr;
    float decay;
    uint16_t *new_compute_copy;
    bt_remainder *new_remainder;
} bt_step_split_args;

BT_INLINE int64_t bt_remainder_words(int64_t elements)
{
    return elements / BT_REMAINDER_BLOCK * BT_REMAINDER_WORDS;
}

#endif
