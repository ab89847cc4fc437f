/* Chooses the micro-batch size and the activation checkpointing policy, where they are `auto`. */
#ifndef BT_TRAIN_AUTO_MICRO_BATCH_H
#define BT_TRAIN_AUTO_MICRO_BATCH_H

#include "train/plan.h"

/* Resolves them to the fastest choice with which every rank needs at most `room` bytes. Every rank
 * comes to the same choice on its own. If none fits, it leaves the smallest in the spec and returns
 * BT_NO_MEMORY, saying what would help. */
bt_status bt_auto_micro_batch(bt_spec *spec, bt_mesh mesh, bool training, size_t room,
                              bt_error *err);

/* The same search a step at a time, for the planner, which can rule out many choices uncompiled. */
typedef struct {
    int64_t rows, largest; /* a data rank's rows, and the fastest micro-batch */
    bool chooses_micro_batch, chooses_recompute, has_expert_ranks;
} bt_fitting;

/* Puts the fastest choice in the spec. */
bt_fitting bt_fitting_start(bt_spec *spec, const bt_mesh *mesh);

/* Moves to the next choice, which needs less memory. False if there is none. */
bool bt_fitting_lighten(const bt_fitting *fitting, bt_spec_train *train);

/* Likewise to the next that may fit in `room`, given the `memory` that the present one needs. */
bool bt_fitting_lighten_to_fit(const bt_fitting *fitting, bt_spec_train *train, bt_memory memory,
                               size_t room);

#endif
