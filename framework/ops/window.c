/* Pooling, and im2col: the patches that turn a convolution into a linear layer. */
#include "blutrain/signals.h"
#include "ops/ops.h"

enum { DOWN, ACROSS, KIND };
enum { BACKWARD_DY, BACKWARD_X };
enum { FIELD_BITS = 15, FIELD_MAX = (1 << FIELD_BITS) - 1, LENGTH_MAX = 1 << 30 };

/* A node has too few attributes to give each number its own. */
static bt_attribute pack(bt_slide slide)
{
    int64_t bits = slide.dilation;
    bits = bits << FIELD_BITS | slide.padding;
    bits = bits << FIELD_BITS | slide.stride;
    return (bt_attribute){bits << FIELD_BITS | slide.size};
}

static bt_sliding unpack(const bt_call *call, int attribute, char length, char places)
{
    int32_t fields[4];
    for (int i = 0; i < 4; i++)
        fields[i] =
            (int32_t)(call->node->attributes[attribute].integer >> i * FIELD_BITS & FIELD_MAX);
    return (bt_sliding){(int32_t)bt_size(call, length),
                        (int32_t)bt_size(call, places),
                        fields[0],
                        fields[1],
                        fields[2],
                        fields[3]};
}

static bt_window_args window_args(const bt_call *call, const void *x, void *y)
{
    return (bt_window_args){
        .type = call->type,
        .kind = (bt_window_kind)call->node->attributes[KIND].integer,
        .batch = bt_size(call, 'b'),
        .channels = bt_size(call, 'c'),
        .down = unpack(call, DOWN, 'h', 'y'),
        .across = unpack(call, ACROSS, 'w', 'x'),
        .x = x,
        .y = y,
    };
}

static bt_fault run_forward(const bt_call *call)
{
    bt_window_args args = window_args(call, call->in[0], call->out[0]);
    return BT_LAUNCH(call, window, &args);
}

static bt_fault run_backward(const bt_call *call)
{
    bt_window_backward_args args = {window_args(call, call->in[BACKWARD_X], NULL),
                                    call->in[BACKWARD_DY], call->out[0]};
    return BT_LAUNCH(call, window_backward, &args);
}

/* T is the taps of a patch, and no dim at all in pooling. */
const bt_op bt_op_window_backward = {
    .name = "window_backward",
    .signature = "byxTc, bhwc? -> bhwc",
    .attributes = "down:integer across:integer kind:integer",
    .unsplit = "hwyxT",
    .run = run_backward,
};

static void gradient(bt_graph *g, const bt_node *node, const bt_value *d_out, bt_value *d_in)
{
    bt_node backward = {&bt_op_window_backward, .in = {d_out[0]}};
    memcpy(backward.attributes, node->attributes, sizeof backward.attributes);
    if (node->attributes[KIND].integer == BT_WINDOW_MAXIMUM)
        backward.in[BACKWARD_X] = node->in[0];
    d_in[0] = bt_emit_as(g, backward, *bt_type_of(g, node->in[0]));
}

const bt_op bt_op_window = {
    .name = "window",
    .signature = "bhwc -> byxTc",
    .attributes = "down:integer across:integer kind:integer",
    .cheap = true,
    .unsplit = "hwyxT",
    .gradient = gradient,
    .run = run_forward,
};

/* Fills in the slide's defaults, and turns `dim` into the output's length. */
static bool settle(bt_slide *slide, bt_dim *dim, bt_window_kind kind)
{
    slide->stride += !slide->stride;
    slide->dilation += !slide->dilation;
    if (slide->size < 1 || dim->size > LENGTH_MAX ||
        (slide->size | slide->stride | slide->padding | slide->dilation) & ~FIELD_MAX ||
        (kind != BT_WINDOW_PATCH && slide->padding > slide->size / 2))
        return false;
    int64_t room = dim->size + 2L * slide->padding - (slide->size - 1L) * slide->dilation - 1;
    dim->size = room / slide->stride + 1;
    return room >= 0;
}

/* A series is treated as an image of one column. */
static bt_value slide_over(bt_graph *g, const char *caller, bt_value x, bt_window window,
                           bt_window_kind kind)
{
    const bt_type type = *bt_type_of(g, bt_required(g, x, caller));
    const bt_dim *dims = type.shape.dims, one = {1, BT_ROLE_NONE};
    const int axes = type.shape.rank - 2;
    if (axes != 1 && axes != 2)
        return bt_graph_fail(
            g, "%s takes [batch, length, channels] or [batch, rows, columns, channels], not %s",
            caller, bt_type_text(&type).text);
    bt_shape result = type.shape;
    for (int axis = 0; axis < axes; axis++) {
        bt_slide *slide = &window.along[axis];
        if (!settle(slide, &result.dims[1 + axis], kind))
            return bt_graph_fail(g,
                                 "%s cannot slide a window of size %d, stride %d, padding %d and "
                                 "dilation %d along dim %d of %s",
                                 caller, slide->size, slide->stride, slide->padding,
                                 slide->dilation, 1 + axis, bt_type_text(&type).text);
        if (kind == BT_WINDOW_PATCH)
            result.dims[result.rank++ - 1] = (bt_dim){slide->size, BT_ROLE_NONE};
    }
    result.dims[result.rank - 1] = dims[axes + 1];

    bt_shape made = result;
    if (axes == 1) {
        window.along[1] = (bt_slide){1, 1, 0, 1};
        x = bt_reshape(g, x, BT_DIMS(dims[0], dims[1], one, dims[2]));
        memmove(&made.dims[3], &made.dims[2], (size_t)(made.rank++ - 2) * sizeof one);
        made.dims[2] = one;
    }
    bt_node node = {&bt_op_window, .in = {x},
                    .attributes = {pack(window.along[0]), pack(window.along[1]), {kind}}};
    return bt_reshape(g, bt_emit_as(g, node, (bt_type){type.dtype, made}), result);
}

bt_value bt_convolve(bt_graph *g, bt_value x, bt_value weight, bt_value bias, bt_window window)
{
    bt_value patches = slide_over(g, "bt_convolve", x, window, BT_WINDOW_PATCH);
    return bt_affine(g, patches, weight, bias, bt_shape_of(g, x).rank - 1);
}

bt_value bt_max_pool(bt_graph *g, bt_value x, bt_window window)
{
    return slide_over(g, "bt_max_pool", x, window, BT_WINDOW_MAXIMUM);
}

bt_value bt_average_pool(bt_graph *g, bt_value x, bt_window window)
{
    return slide_over(g, "bt_average_pool", x, window, BT_WINDOW_AVERAGE);
}
