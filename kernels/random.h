/* Counter-based random numbers: a value depends on its key and index alone, so no thread count,
 * back end or split of the work changes it. Stored runs rely on these exact functions. */
#ifndef BT_KERNELS_RANDOM_H
#define BT_KERNELS_RANDOM_H

#include "kernels/launch.h"

#define BT_RANDOM_STRIDE 0x9e3779b97f4a7c15u

/* The key of a key's `index`-th independent stream (SplitMix64). */
BT_INLINE uint64_t bt_random_key(uint64_t key, uint64_t index)
{
    uint64_t x = key + (index + 1) * BT_RANDOM_STRIDE;
    x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9u;
    x = (x ^ (x >> 27)) * 0x94d049bb133111ebu;
    return x ^ (x >> 31);
}

/* 32 bits of a stream, cheap enough for the inner loop of attention. */
BT_INLINE uint32_t bt_random_bits(uint64_t key, uint32_t index)
{
    uint32_t x = (uint32_t)key + index * 0x9e3779b9u;
    x = (x ^ (x >> 16)) * 0x7feb352du;
    x = (x ^ (x >> 15) ^ (uint32_t)(key >> 32)) * 0x846ca68bu;
    return x ^ (x >> 16);
}

typedef struct {
    float rate;                  /* in [0, 1); 0 drops nothing and reads no key */
    uint64_t site;               /* tells one dropout of a model from the others */
    const uint64_t *sample_keys; /* [batch] */
} bt_dropout_mask;

/* Element `i` of a sample's `line` is kept, and scaled by 1 / (1 - rate), when
 * bt_random_bits(bt_dropout_line_key(...), i) >= bt_dropout_threshold(rate). */
BT_INLINE uint64_t bt_dropout_line_key(const bt_dropout_mask *mask, int64_t sample, uint64_t line)
{
    return bt_random_key(mask->sample_keys[sample] + mask->site, line);
}

/* The site at which line 0 is the given site's line `first`, for a rank that holds a part. */
BT_INLINE uint64_t bt_dropout_site_from(uint64_t site, uint64_t first)
{
    return site + first * BT_RANDOM_STRIDE;
}

BT_INLINE uint32_t bt_dropout_threshold(float rate)
{
    return (uint32_t)(rate * 4294967296.0f);
}

#endif
