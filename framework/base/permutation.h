/* Seeded orders that need no memory. Stored runs rely on these exact functions. */
#ifndef BT_DATA_PERMUTATION_H
#define BT_DATA_PERMUTATION_H

#include <stdbool.h>
#include <stdint.h>

/* The `index`-th random number of a key. */
uint64_t bt_keyed_hash(uint64_t key, uint64_t index);

/* Where the key's permutation of [0, count) sends `index`. */
int64_t bt_permute(uint64_t key, int64_t count, int64_t index);

/* A fraction from 0 to 1, in fixed point. */
uint64_t bt_share_of(double fraction);

/* Picks an evenly spaced share of all samples. Says whether *sample_index is picked, and changes it
 * to its index among the picked ones, or else among the others. */
bool bt_share_takes(uint64_t share, int64_t *sample_index);

#endif
