/* Windows that slide over images [batch, rows, columns, channels]: a convolution's patches
 * (im2col), and pooling. Gradients are gathered by the element that they belong to, never
 * scattered. */
#ifndef BT_KERNELS_WINDOW_H
#define BT_KERNELS_WINDOW_H

#include "kernels/launch.h"

/* Along one axis, tap k of place p reads index p * stride + k * dilation - padding. */
typedef struct {
    int32_t length, places;
    int32_t taps, stride, padding, dilation;
} bt_sliding;

typedef enum {
    BT_WINDOW_PATCH,   /* every tap, with zeros for the padding */
    BT_WINDOW_MAXIMUM, /* the first among equals takes the gradient */
    BT_WINDOW_AVERAGE, /* of the taps that are not padding */
} bt_window_kind;

/* y is [batch, places, places, channels], and of patches [..., taps, taps, channels]. */
typedef struct {
    bt_real type;
    bt_window_kind kind;
    int64_t batch, channels;
    bt_sliding down, across;
    const void *x;
    void *y;
} bt_window_args;

typedef struct {
    bt_window_args forward; /* with no y, and with x only for a maximum */
    const void *dy;
    void *dx;
} bt_window_backward_args;

BT_INLINE int64_t bt_window_taps(const bt_window_args *args)
{
    return args->kind == BT_WINDOW_PATCH ? (int64_t)args->down.taps * args->across.taps : 1;
}

/* A line is a run of `channels` elements. */
BT_INLINE int64_t bt_window_lines_in(const bt_window_args *args)
{
    return args->batch * args->down.length * args->across.length;
}

BT_INLINE int64_t bt_window_lines_out(const bt_window_args *args)
{
    return args->batch * args->down.places * args->across.places * bt_window_taps(args);
}

/* The index that a tap reads, or -1 in the padding. */
BT_INLINE int32_t bt_sliding_index(bt_sliding axis, int32_t place, int32_t tap)
{
    int32_t index = place * axis.stride + tap * axis.dilation - axis.padding;
    return index >= 0 && index < axis.length ? index : -1;
}

/* The place at which a tap reads that index, or -1. */
BT_INLINE int32_t bt_sliding_place(bt_sliding axis, int32_t index, int32_t tap)
{
    int32_t reach = index + axis.padding - tap * axis.dilation, place = reach / axis.stride;
    return reach >= 0 && place * axis.stride == reach && place < axis.places ? place : -1;
}

typedef struct {
    int64_t image;
    int32_t row, column;
} bt_pixel;

BT_INLINE bt_pixel bt_pixel_at(int64_t line, int32_t rows, int32_t columns)
{
    int64_t image = line / ((int64_t)rows * columns), within = line - image * rows * columns;
    bt_pixel pixel = {image, (int32_t)(within / columns), (int32_t)(within % columns)};
    return pixel;
}

/* The line of x under a tap of the window at `place`, or -1. */
BT_INLINE int64_t bt_window_source(const bt_window_args *args, bt_pixel place, int32_t down,
                                   int32_t across)
{
    int32_t row = bt_sliding_index(args->down, place.row, down);
    int32_t column = bt_sliding_index(args->across, place.column, across);
    if (row < 0 || column < 0)
        return -1;
    return (place.image * args->down.length + row) * args->across.length + column;
}

/* The line of y to which that tap goes. */
BT_INLINE int64_t bt_window_target(const bt_window_args *args, bt_pixel place, int32_t tap)
{
    int64_t line =
        (place.image * args->down.places + place.row) * args->across.places + place.column;
    return args->kind == BT_WINDOW_PATCH ? line * bt_window_taps(args) + tap : line;
}

#endif
