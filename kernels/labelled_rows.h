/* Lets the LM head skip the rows whose labels are masked, such as prompts and padding. Only the
 * device knows how many there are, so the GEMMs read their size there. */
#ifndef BT_KERNELS_LABELLED_ROWS_H
#define BT_KERNELS_LABELLED_ROWS_H

#include "kernels/gemm.h"

enum { BT_LABELLED_UNIT = 64 };

/* Compacts the labelled rows, in their order. Every other entry of the first three outputs is -1.
 */
typedef struct {
    int64_t rows, chunk_rows;
    const int32_t *targets;
    int32_t *sources;         /* [rows]: the row that goes to each place */
    int32_t *places;          /* [rows]: the place of each row */
    int32_t *compact_targets; /* [rows] */
    int32_t *bounds;          /* [chunks, 2]: 0, and bt_labelled_in_chunk */
} bt_compact_rows_args;

/* A positive number of whole units, since these rows are the k of the head's weight gradient. */
BT_INLINE int32_t bt_labelled_in_chunk(const bt_compact_rows_args *args, int64_t labelled,
                                       int64_t first)
{
    const int64_t wanted = bt_round_up(labelled > first ? labelled - first : 1, BT_LABELLED_UNIT);
    const int64_t left = args->rows - first,
                  room = left < args->chunk_rows ? left : args->chunk_rows;
    return (int32_t)(wanted < room ? wanted : room);
}

/* A plain GEMM whose m, or else k, is lowered to bounds[1]. On a GPU, that is whole units. */
typedef struct {
    bt_gemm_args gemm;
    const int32_t *bounds;
    bool of_k;
} bt_bounded_gemm_args;

#endif
