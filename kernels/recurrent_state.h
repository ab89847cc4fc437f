/* Decoding with a recurrent state. Each sequence owns a slot in an array of states, and each token
 * of a step names its sequence's slot. The tokens of one sequence are neighbours and in order: a
 * run. A token at position 0 ignores what its slot held, and the others go on from it. A token
 * whose slot is below 0 only pads the step: it changes no state, and gets zeros. */
#ifndef BT_KERNELS_RECURRENT_STATE_H
#define BT_KERNELS_RECURRENT_STATE_H

#include "kernels/launch.h"

/* Whether the token is in the same run as the one before it. */
BT_INLINE bool bt_continues_run(const int32_t *slots, int64_t tokens, int64_t token)
{
    return token > 0 && token < tokens && slots[token] >= 0 && slots[token] == slots[token - 1];
}

#endif
