/* Fits ZB-V to a job, by trial compilations: orders its actions by their costs, and keeps a rank's
 * activation memory within the most that a rank needs under 1F1B.
 *
 * The schedule saves as many layers, but has more P2P buffers, may have unequal chunks, and puts
 * the LM head's logits on a rank whose stashes are full. The rank makes up for those by
 * recomputing, and then by making fewer logits at once. Where whole blocks are recomputed already,
 * all stages keep fewer micro-batches in flight. */
#ifndef BT_TRAIN_ZERO_BUBBLE_FIT_H
#define BT_TRAIN_ZERO_BUBBLE_FIT_H

#include "passes/compile.h"
#include "passes/zero_bubble_order.h"
#include "spec/spec.h"

typedef struct {
    size_t activations;
    size_t stashed, buffered; /* of those, in the stashes and the P2P buffers */
    size_t p2p_buffer;
    size_t stash[2];         /* under ZB-V, by virtual stage */
    bt_chunk_costs costs[2]; /* likewise */
} bt_trial_result;

/* Compiles a rank's training passes with those savings. It measures the cut and fills the table
 * unless it is given them, and the caller frees both either way. */
typedef bt_status bt_trial(const bt_spec *spec, bt_mesh mesh, bt_savings savings, bt_stage_cut *cut,
                           bt_pipeline_table *table, bt_trial_result *out, bt_error *err);

/* The table is the same on all ranks, and the savings on all of a stage. Under another schedule the
 * table stays empty, and there are none. The caller frees table->actions either way. */
bt_status bt_zero_bubble_fit(const bt_spec *spec, bt_mesh mesh, bt_trial *trial,
                             bt_pipeline_table *table, bt_savings *savings, bt_error *err);

#endif
