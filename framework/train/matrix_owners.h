/* Divides an optimizer's work on whole matrices among the ranks that hold them, so that what lies
 * between gather_matrix and shard_matrix is computed once.
 *
 * The optimizer is traced three times. The first trace of each matrix tells what it gathers, and
 * that goes to the matrix's owner. The owner's second trace tells what it makes of the whole
 * matrix, and that comes back. The last trace is the update, in which shard_matrix gives that
 * result. There gather_matrix is a plain all-gather, which pruning removes unless the whole matrix
 * has some other use. So whatever cannot be divided is still right, and is only repeated. */
#ifndef BT_TRAIN_MATRIX_OWNERS_H
#define BT_TRAIN_MATRIX_OWNERS_H

#include "train/matrix_layout.h"

enum {
    BT_DIVIDED_CALLS = 16
}; /* of gather_matrix and shard_matrix in a trace; more are repeated */

/* Initialise the first two members. */
struct bt_update_context {
    const bt_store *store;
    size_t bucket;

    int call_count; /* in the present trace */
    struct bt_matrix_call {
        bool gathers;
        bt_value in, out; /* in the latest trace */
        bt_value given;   /* the owner's whole matrix, or a result that is pending; or BT_NONE */
        unsigned needs;   /* the gathers, by call, from which an owner can compute `in`; or 0 */
    } calls[BT_DIVIDED_CALLS];
};

/* Sets the update's context and its two functions, for a new trace. */
void bt_update_attach(bt_update *update, struct bt_update_context *context);

typedef struct {
    /* Traces the optimizer for the context's bucket, and writes nothing back. */
    void (*trace)(void *tracer, struct bt_update_context *context);
    void *tracer;
    const bt_update *shared; /* its values are the same on every rank */
} bt_dry_tracer;

/* Takes a round of matrices of one shape, at most one for each holder, up to their last traces. */
void bt_divide_matrices(bt_graph *g, const bt_dry_tracer *dry, struct bt_update_context *round,
                        int count);

#endif
