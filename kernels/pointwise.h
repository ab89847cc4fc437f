/* Kernels in which an output element depends on few input elements. An output may be the very
 * array of an input with the same type and shape. */
#ifndef BT_KERNELS_POINTWISE_H
#define BT_KERNELS_POINTWISE_H

#include "kernels/launch.h"
#include "kernels/random.h"

typedef enum {
    BT_ACTIVATE_GELU_TANH,
    BT_ACTIVATE_GELU_ERF,
    BT_ACTIVATE_RELU,
    BT_ACTIVATE_SWIGLU, /* x holds adjacent (gate, up) pairs; y = silu(gate) * up is half as long */
} bt_activate;

typedef struct {
    bt_real type;
    bt_activate function;
    int64_t count; /* elements of y */
    const void *x;
    void *y;
} bt_activation_args;

typedef struct {
    bt_real type;
    bt_activate function;
    int64_t count; /* elements of dy */
    const void *dy, *x;
    void *dx;
} bt_activation_backward_args;

/* y = x * factor * *scale + addend, converted to y's type. It also adds and casts. */
typedef struct {
    bt_real x_type, y_type;
    int64_t count;
    const void *x;
    float factor;
    const float *scale; /* one number on the device, or NULL for 1 */
    const void *addend;
    void *y;
} bt_scale_args;

/* y[i] = mean + deviation * sqrt(-2 ln u) cos(2 pi v), where r = bt_random_key(key, first + i),
 * u = ((r >> 40) + 1) / 2^24 and v = (r & 0xffffff) / 2^24. No deviation gives exactly `mean`. */
typedef struct {
    bt_real type;
    int64_t count, first;
    float mean, deviation;
    uint64_t key;
    void *y;
} bt_fill_args;

/* y = dropout(x) + addend over [batch, lines, width]; see bt_dropout_mask. */
typedef struct {
    bt_real type;
    int64_t batch, lines, width;
    bt_dropout_mask mask;
    const void *x, *addend;
    void *y;
} bt_dropout_args;

/* Copies `rows` runs of bytes, which do not overlap. The strides are in bytes too. */
typedef struct {
    size_t rows, row_bytes;
    const void *from;
    size_t from_stride;
    void *to;
    size_t to_stride;
} bt_copy_args;

BT_INLINE bt_copy_args bt_copy_reversed(bt_copy_args copy)
{
    bt_copy_args back = {copy.rows,      copy.row_bytes,    copy.to,
                         copy.to_stride, (void *)copy.from, copy.from_stride};
    return back;
}

enum { BT_MAX_HEAD_DIM = 256 };

/* Over [tokens, heads, members, width]: in the first `rotated` members of each head, turns
 * elements (i, i + width / 2) by the fp32 angle position * frequencies[i]. The other members are
 * copied, or left untouched when y is x. */
typedef struct {
    bt_real type;
    int64_t tokens, heads, members, rotated, width;
    bool inverse;
    float frequencies[BT_MAX_HEAD_DIM / 2];
    const int32_t *positions; /* [tokens] */
    const void *x;
    void *y;
} bt_rope_args;

#endif
