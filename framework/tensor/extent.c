#include "tensor/extent.h"

#include <string.h>

#include "base/array.h"

bt_shard_extent bt_shard_extent_whole(bt_shape whole)
{
    bt_shard_extent extent = {.whole = whole};
    for (int dim = 0; dim < whole.rank; dim++)
        extent.sizes[dim] = whole.dims[dim].size;
    return extent;
}

bt_shape bt_shard_extent_shape(const bt_shard_extent *extent)
{
    bt_shape shape = extent->whole;
    for (int dim = 0; dim < shape.rank; dim++)
        shape.dims[dim].size = extent->sizes[dim];
    return shape;
}

/* How many of the extent's elements come before that index of the whole tensor. */
static int64_t elements_before(const bt_shard_extent *extent, int64_t in_whole)
{
    bt_shape shape = bt_shard_extent_shape(extent);
    int64_t whole_stride = bt_shape_elements(&extent->whole), stride = bt_shape_elements(&shape);
    int64_t count = 0;
    for (int dim = 0; dim < shape.rank; dim++) {
        whole_stride /= extent->whole.dims[dim].size;
        stride /= extent->sizes[dim];
        int64_t along = in_whole / whole_stride - extent->starts[dim];
        count += BT_MIN(BT_MAX(along, 0), extent->sizes[dim]) * stride;
        if (along < 0 || along >= extent->sizes[dim])
            return count;
        in_whole %= whole_stride;
    }
    return count + in_whole;
}

bt_run_of_elements bt_piece_run_from(const bt_piece *piece, int64_t in_whole)
{
    const bt_shard_extent *extent = &piece->extent;
    const int64_t in_extent = BT_MAX(elements_before(extent, in_whole), piece->first);
    bt_run_of_elements run = {.in_piece = in_extent - piece->first};
    int64_t rest = in_extent, whole_stride = 1, length = 1;
    for (int dim = extent->whole.rank - 1; dim >= 0; dim--) {
        run.in_whole += (extent->starts[dim] + rest % extent->sizes[dim]) * whole_stride;
        rest /= extent->sizes[dim];
        length *= length == whole_stride ? extent->sizes[dim] : 1;
        whole_stride *= extent->whole.dims[dim].size;
    }
    run.count =
        BT_MIN(BT_MAX(0, piece->first + piece->count - in_extent), length - in_extent % length);
    return run;
}

int64_t bt_piece_copy(const bt_piece *target, float *to, const bt_piece *source, const void *from)
{
    int64_t copied = 0;
    for (int64_t at = 0;;) {
        bt_run_of_elements wanted = bt_piece_run_from(target, at);
        bt_run_of_elements held = bt_piece_run_from(source, wanted.in_whole);
        if (wanted.count == 0 || held.count == 0)
            return copied;
        at = held.in_whole;
        if (held.in_whole != wanted.in_whole)
            continue;
        int64_t count = BT_MIN(wanted.count, held.count);
        memcpy(to + wanted.in_piece, (const char *)from + held.in_piece * sizeof *to,
               count * sizeof *to);
        copied += count;
        at += count;
    }
}
