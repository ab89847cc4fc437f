/* Chooses the micro-batch size and the activation checkpointing policy, where they are `auto`. */
#ifndef BT_TRAIN_AUTO_MICRO_BATCH_H
#define BT_TRAIN_AUTO_MICRO_BATCH_H

#include "train/plan.h"

/* Resolves them to the fastest choice with which every rank needs at most `room` bytes. Every rank
 * comes to the same choice on its own. If none fits, it leaves the smallest in the spec and returns
 * BT_NO_MEMORY, saying what would help. */
bt_status bt_auto_micro_batch(bt_spec *spec, bt_mesh mesh, bool training, size_t room,
                              bt_error *err);

#endif
