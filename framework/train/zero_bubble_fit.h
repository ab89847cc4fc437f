/* Keeps a ZB-V rank's activation memory within the most that a rank needs under 1F1B. The schedule
 * saves as many layers, but has more P2P buffers, may have unequal chunks, and puts the LM head's
 * logits on a rank whose stashes are full. The rank makes up for those by recomputing, and
 * then by making fewer logits at once. */
#ifndef BT_TRAIN_ZERO_BUBBLE_FIT_H
#define BT_TRAIN_ZERO_BUBBLE_FIT_H

#include "passes/compile.h"
#include "spec/spec.h"

typedef struct {
    size_t activations, stashed;
} bt_trial_bytes;

/* Compiles a rank's training passes with those savings. It measures the cut unless it
 * is given one, and the caller frees cut->loads either way. */
typedef bt_status bt_trial(const bt_spec *spec, bt_mesh mesh, bt_savings savings, bt_stage_cut *cut,
                           bt_trial_bytes *out, bt_error *err);

/* The savings are the same on all ranks of a stage, and none under another schedule. */
bt_status bt_zero_bubble_fit(const bt_spec *spec, bt_mesh mesh, bt_trial *trial,
                             bt_savings *savings, bt_error *err);

#endif
