#include "base/permutation.h"

#include <xxhash.h>

enum { ROUNDS = 8, HALF_BITS_MIN = 3, SHARE_BITS = 62 };

uint64_t bt_keyed_hash(uint64_t key, uint64_t index)
{
    const uint64_t words[] = {key, index};
    return XXH64(words, sizeof words, 0);
}

/* A Feistel network permutes the numbers of 2 * half_bits bits, whatever its round function. */
static uint64_t encipher(uint64_t key, int half_bits, uint64_t number)
{
    uint64_t mask = (UINT64_C(1) << half_bits) - 1, left = number >> half_bits,
             right = number & mask;
    for (uint64_t round = 0; round < ROUNDS; round++) {
        uint64_t mixed = left ^ (bt_keyed_hash(key, right * ROUNDS + round) & mask);
        left = right;
        right = mixed;
    }
    return left << half_bits | right;
}

int64_t bt_permute(uint64_t key, int64_t count, int64_t index)
{
    int half_bits = HALF_BITS_MIN;
    while (half_bits < 32 && UINT64_C(1) << 2 * half_bits < (uint64_t)count)
        half_bits++;
    /* Following the cycle until it is back in range keeps the map one to one. */
    uint64_t number = (uint64_t)index;
    do
        number = encipher(key, half_bits, number);
    while (number >= (uint64_t)count);
    return (int64_t)number;
}

uint64_t bt_share_of(double fraction)
{
    return (uint64_t)(fraction * (double)(UINT64_C(1) << SHARE_BITS));
}

static int64_t taken_before(uint64_t share, int64_t sample_index)
{
    unsigned __int128 half = UINT64_C(1) << (SHARE_BITS - 1);
    return (int64_t)(((unsigned __int128)share * (uint64_t)sample_index + half) >> SHARE_BITS);
}

bool bt_share_takes(uint64_t share, int64_t *sample_index)
{
    int64_t before = taken_before(share, *sample_index);
    bool takes = taken_before(share, *sample_index + 1) > before;
    *sample_index = takes ? before : *sample_index - before;
    return takes;
}
