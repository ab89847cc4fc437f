/* Keeps a ZB-V rank's activation memory within the most that a rank needs under 1F1B. The schedule
 * saves as many layers, but has more P2P buffers, may have unequal chunks, and puts the LM head's
 * logits on a rank whose stashes are full. The rank makes up for those by recomputing. */
#ifndef BT_TRAIN_ZERO_BUBBLE_FIT_H
#define BT_TRAIN_ZERO_BUBBLE_FIT_H

#include "passes/pipeline_balance.h"
#include "spec/spec.h"

typedef struct {
    size_t activations, stashed;
} bt_trial_bytes;

/* Compiles a rank's training passes as if they recomputed that share. It measures the cut unless it
 * is given one, and the caller frees cut->loads either way. */
typedef bt_status bt_trial(const bt_spec *spec, bt_mesh mesh, double share, bt_stage_cut *cut,
                           bt_trial_bytes *out, bt_error *err);

/* The share of its saved activations that the rank is to recompute: the same on all ranks of a
 * stage, and 0 under another schedule. */
bt_status bt_zero_bubble_fit(const bt_spec *spec, bt_mesh mesh, bt_trial *trial, double *share,
                             bt_error *err);

#endif
