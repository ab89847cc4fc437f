/* Compilation: runs the list of passes that turns a traced graph into a program. */
#ifndef BT_PASSES_COMPILE_H
#define BT_PASSES_COMPILE_H

#include "passes/parallel.h"

/* Memory that a rank saves at a cost in time. All zeros save none. */
typedef struct {
    double recomputed_share; /* of the activations that the policy would save */
    /* The most rows of logits at once. With it goes bt_finish_head_in_forward. */
    int64_t logit_rows;
} bt_savings;

typedef struct {
    const char *name; /* for dumps */
    bt_target target;
    const bt_mesh *mesh; /* NULL for a graph that is already one rank's */
    int chunk;           /* the model chunk, under pipeline parallelism */
    const bt_stage_cut *cut;
    bool is_half_batch; /* the program is to run two of the graph's batches */
    /* Of a step, if the program runs them in a row and is told which is the first; or else 0. */
    int64_t micro_batches;
    bt_recompute recompute;
    bt_savings savings;
    /* Under ZB-V: the bytes of a stash that weight gradients must leave free. */
    size_t stash_margin;
    bool fuse, generate; /* fuse into hand-written kernels, and generate new ones */
    bool is_trial;       /* the program is only measured: it has no dumps, and needs no kernels */
} bt_compile_options;

/* Takes the graph, whether it succeeds or not, and reports an error made while tracing it. With
 * BT_DUMP_GRAPHS set to a folder, writes the graph there after every pass, and the MLIR. */
bt_status bt_compile(bt_graph *g, const bt_compile_options *options, bt_program **out,
                     bt_error *err);

#endif
