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
    BT_ACTIVATE_SWIGLU,         /* silu(gate) * up */
    BT_ACTIVATE_GEGLU_TANH,     /* gelu(gate) * up */
    BT_ACTIVATE_GEGLU_ERF,      /* gelu(gate) * up */
    BT_ACTIVATE_CLAMPED_SWIGLU, /* gpt-oss's: see below */
    BT_ACTIVATE_SILU,
} bt_activate;

/* A gated activation's x holds adjacent (gate, up) pairs, so y is half as long. */
BT_INLINE bool bt_is_gated(bt_activate function)
{
    return function >= BT_ACTIVATE_SWIGLU && function <= BT_ACTIVATE_CLAMPED_SWIGLU;
}

BT_INLINE int64_t bt_inputs_per_output(bt_activate function)
{
    return bt_is_gated(function) ? 2 : 1;
}

/* Clamped SwiGLU is (u + 1) * g * sigmoid(alpha * g), where g = min(gate, limit) and u is `up`
 * clamped to [-limit, limit]. Wherever arguments have a `limit`, 0 stands for gpt-oss's 7. */
#define BT_CLAMPED_SWIGLU_ALPHA 1.702f

BT_INLINE float bt_swiglu_limit(float limit)
{
    return limit > 0 ? limit : 7;
}

typedef struct {
    bt_real type;
    bt_activate function;
    int64_t count; /* elements of y */
    const void *x;
    void *y;
    float limit;
} bt_activation_args;

typedef struct {
    bt_real type;
    bt_activate function;
    int64_t count; /* elements of dy */
    const void *dy, *x;
    void *dx;
    float limit;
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

/* y[i] = mean + std * sqrt(-2 ln u) cos(2 pi v), where r = bt_random_key(key, first + i),
 * u = ((r >> 40) + 1) / 2^24 and v = (r & 0xffffff) / 2^24. A std of 0 gives exactly `mean`. */
typedef struct {
    bt_real type;
    int64_t count, first;
    float mean, std;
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

/* RoPE over [tokens, heads, members, width]: in the first `rotated` members of each head, rotates
 * the i-th pair of elements by the fp32 angle position * frequencies[i]. All else is copied, or
 * left untouched when y is x. `inverse` applies the transpose, which is the backward pass. */
typedef struct {
    bt_real type;
    int64_t tokens, heads, members, rotated, width;
    bool inverse;
    float frequencies[BT_MAX_HEAD_DIM / 2];
    const int32_t *positions; /* [tokens] */
    const void *x;
    void *y;

    /* Partial RoPE: only `rotary_width` elements from `rotary_start` on rotate; 0 for `width`. */
    int64_t rotary_width, rotary_start;
    bool interleaved; /* the pairs among those are (2i, 2i + 1), not (i, i + rotary_width / 2) */
    float magnitude;  /* YaRN's and LongRoPE's attention factor, on cos and sin; 0 for 1 */
} bt_rope_args;

/* Fills in what 0 stands for, and checks the sizes. Back ends work on the result. */
BT_INLINE bt_fault bt_rope_resolve(bt_rope_args *args)
{
    args->rotary_width = args->rotary_width ? args->rotary_width : args->width;
    args->magnitude = args->magnitude != 0 ? args->magnitude : 1;
    if (args->width > BT_MAX_HEAD_DIM || (args->width | args->rotary_width) % 2)
        return "RoPE needs an even head_dim of at most 256, and an even rotary width";
    const bool inside = args->rotary_start >= 0 && args->rotary_width > 0 &&
                        args->rotary_start + args->rotary_width <= args->width;
    return inside ? NULL : "RoPE's rotary elements must lie within the head";
}

#endif
