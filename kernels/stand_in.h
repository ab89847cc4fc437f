/* The emulator's stand-in for a collective: it holds launch->workers SMs for a set time, and moves
 * bytes through memory at an even pace meanwhile. */
#ifndef BT_KERNELS_STAND_IN_H
#define BT_KERNELS_STAND_IN_H

#include "kernels/launch.h"

/* Fills `to` with copies of `from`, so that later kernels get numbers like real ones. Then it
 * copies `extra_bytes` more, from one half of `spare` to the other, round and round. All sizes are
 * even. */
typedef struct {
    double seconds;
    const void *from;
    void *to;
    size_t from_bytes, to_bytes, extra_bytes;
    void *spare;
    size_t spare_bytes;
    uint64_t *nanoseconds; /* NULL, or a total to which it adds its own time */
} bt_stand_in_args;

#endif
