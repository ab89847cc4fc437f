/* Shard extents: the part of a tensor that a rank holds. */
#ifndef BT_TENSOR_EXTENT_H
#define BT_TENSOR_EXTENT_H

#include "tensor/type.h"

/* A shard of a tensor: a start and a size along each dim. */
typedef struct {
    bt_shape whole;
    int64_t starts[BT_MAX_RANK], sizes[BT_MAX_RANK];
} bt_shard_extent;

bt_shard_extent bt_shard_extent_whole(bt_shape whole);

bt_shape bt_shard_extent_shape(const bt_shard_extent *extent);

/* ZeRO's flat shard of an extent: its elements `first` to `first + count`, in row-major order. */
typedef struct {
    bt_shard_extent extent;
    int64_t first, count;
} bt_piece;

/* Elements that are contiguous both in a piece and in the whole tensor. */
typedef struct {
    int64_t in_piece, in_whole, count;
} bt_run_of_elements;

/* The piece's first run that has elements at or after `in_whole`. Its count is 0 if none does. */
bt_run_of_elements bt_piece_run_from(const bt_piece *piece, int64_t in_whole);

/* Copies the elements that two pieces of one fp32 tensor share, and returns how many. */
int64_t bt_piece_copy(const bt_piece *target, float *to, const bt_piece *source, const void *from);

#endif
