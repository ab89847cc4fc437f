#include "tensor/box.h"

#include <string.h>

#include "base/array.h"

static int64_t length_of(const bt_shape *shape, int dim)
{
    return dim < shape->rank ? shape->dims[dim].size : 1;
}

bt_box bt_box_whole(bt_shape whole)
{
    return (bt_box){whole, .size = length_of(&whole, 0)};
}

bool bt_box_is_whole(const bt_box *box)
{
    return box->size == length_of(&box->whole, box->dim);
}

bt_shape bt_box_shape(const bt_box *box)
{
    bt_shape shape = box->whole;
    shape.dims[box->dim].size = box->size;
    return shape;
}

bt_run_of_elements bt_piece_run_from(const bt_piece *piece, int64_t in_whole)
{
    const bt_box *box = &piece->box;
    int64_t inner = 1;
    for (int dim = box->dim + 1; dim < box->whole.rank; dim++)
        inner *= box->whole.dims[dim].size;
    int64_t stride = length_of(&box->whole, box->dim) * inner;
    int64_t offset = box->start * inner, length = box->size * inner;

    int64_t within = BT_MAX(0, in_whole % stride - offset);
    int64_t in_box = in_whole / stride * length + BT_MIN(within, length);
    in_box = BT_MAX(in_box, piece->first);
    int64_t left = BT_MAX(0, piece->first + piece->count - in_box);
    return (bt_run_of_elements){
        .in_piece = in_box - piece->first,
        .in_whole = in_box / length * stride + offset + in_box % length,
        .count = BT_MIN(left, length - in_box % length),
    };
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
