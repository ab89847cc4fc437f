/* The user's reward program. It is started for each batch, without a shell, reads a JSON line for
 * each completion, and writes a number a line. */
#ifndef BT_TRAIN_REWARD_H
#define BT_TRAIN_REWARD_H

#include "base/text.h"
#include "spec/spec.h"

/* `lines` has `count` lines. A program that fails, writes anything else, or neither reads nor
 * writes for recovery.stall is BT_BAD_INPUT. One that a signal from outside has ended is BT_FAILED.
 */
bt_status bt_reward_run(const bt_spec *spec, const bt_text *lines, size_t count, double *rewards,
                        bt_error *err);

#endif
