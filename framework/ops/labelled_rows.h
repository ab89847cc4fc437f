/* For an op of the LM head that needs only its labelled rows: compacts them in its workspace. */
#ifndef BT_OPS_LABELLED_ROWS_H
#define BT_OPS_LABELLED_ROWS_H

#include "kernels/workspace.h"
#include "ops/head_chunks.h"

/* `call` stands in for the op's own, with compact copies of the tensors that have a line for each
 * row. The outputs' masked rows come out as zeros. */
typedef struct {
    bt_call call;
    bt_compact_rows_args order; /* without `bounds` where the rows stay as they are */
    bt_workspace workspace;     /* what the copies take */
} bt_labelled_rows;

/* `inputs` and `outputs` have a bit for each such real tensor. With neither, nothing is compacted.
 */
bt_labelled_rows bt_labelled_rows_of(const bt_call *call, unsigned inputs, unsigned outputs);

/* Before and after the op's work on rows->call. */
bt_fault bt_labelled_rows_gather(const bt_labelled_rows *rows, const bt_call *call);
bt_fault bt_labelled_rows_scatter(const bt_labelled_rows *rows, const bt_call *call);

/* How many rows of the chunk from row `first` are in use, on the device; or NULL for all. */
const int32_t *bt_labelled_rows_used(const bt_labelled_rows *rows, int64_t first);

/* One of that chunk's GEMMs, whose m, or else k, is its rows. */
bt_fault bt_labelled_rows_gemm(const bt_labelled_rows *rows, int64_t first,
                               const bt_gemm_args *gemm, bool of_k, const bt_launch *launch);

#endif
