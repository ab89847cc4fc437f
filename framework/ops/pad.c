/* Pads a block with zeros. A sum of such blocks is a stacked or block-diagonal matrix, in one
 * kernel for each. The block has [f] of the [w]hole rows, and perhaps [p] of the [c]olumns too. */
#include <string.h>

#include "ops/primitive.h"

enum { LEADING_RANK, ROWS, FIRST_ROW, COLUMNS, FIRST_COLUMN };

/* The sizes of either op. Without columns, there is one. */
static bt_pad_args sizes_of(const bt_call *call)
{
    const bt_attribute *place = call->node->attributes;
    bt_pad_args args = {.outer = bt_size(call, 'A'),
                        .inner = bt_size(call, 'B'),
                        .rows = {bt_size(call, 'w'), place[FIRST_ROW].integer, bt_size(call, 'f')},
                        .columns = {1, 0, 1}};
    if (strchr(bt_node_signature(call->node), 'p'))
        args.columns =
            (bt_pad_range){bt_size(call, 'c'), place[FIRST_COLUMN].integer, bt_size(call, 'p')};
    args.type = bt_element_of(call->node->shared_dtype);
    return args;
}

static bt_fault run(const bt_call *call)
{
    bt_pad_args args = sizes_of(call);
    args.x = call->in[0];
    args.addend = call->in[BT_RESIDUAL(0)];
    args.y = call->out[0];
    return BT_LAUNCH(call, pad, &args);
}

static bt_fault run_backward(const bt_call *call)
{
    const bt_pad_args s = sizes_of(call);
    const int64_t line = s.columns.whole, row = s.inner * line;
    const int64_t own_line = s.columns.count, own_row = s.inner * own_line;
    const size_t skipped =
        (size_t)(s.rows.first * row + s.columns.first) * bt_dtype_bytes(call->node->shared_dtype);
    const bt_map_args args = {
        BT_FUNCTION_ADD,
        .rank = 3,
        .sizes = {s.outer, s.rows.count * s.inner, own_line},
        .operands = {{(const char *)call->in[0] + skipped, s.type, {s.rows.whole * row, line, 1}},
                     {call->in[BT_RESIDUAL(0)],
                      BT_ELEMENT_F32,
                      {s.rows.count * own_row, own_line, 1}}},
        .y_type = BT_ELEMENT_F32,
        .y = call->out[0],
    };
    return BT_LAUNCH(call, map, &args);
}

/* A weight's gradient is made in fp32, and is read before autodiff's cast rounds it. */
static void gradient(bt_graph *g, const bt_node *node, const bt_value *d_out, bt_value *d_in)
{
    const bt_shape block = bt_shape_of(g, node->in[0]);
    const bt_node *cast = bt_latest_producer(g, d_out[0]);
    bt_node backward = {&bt_op_pad_backward,
                        .in = {cast && cast->op == &bt_op_to_bf16 ? cast->in[0] : d_out[0]}};
    memcpy(backward.attributes, node->attributes, sizeof backward.attributes);
    backward.attributes[ROWS].dim = block.dims[node->attributes[LEADING_RANK].integer];
    backward.attributes[COLUMNS].dim = block.dims[block.rank - 1];
    if (*node->form.signature)
        strcpy(backward.form.signature, "AwB -> AfB:f32");
    d_in[0] = bt_emit(g, backward).out[0];
}

const bt_op bt_op_pad = {
    .name = "pad",
    .signature = "AfBp -> AwBc",
    .attributes = "A:rank w:dim first_row:integer c:dim first_column:integer",
    .accumulates = BT_BIT(0),
    .cheap = true,
    .unsplit = "fwpc",
    .linear = true,
    .gradient = gradient,
    .run = run,
};

const bt_op bt_op_pad_backward = {
    .name = "pad_backward",
    .signature = "AwBc -> AfBp:f32",
    .attributes = "A:rank f:dim first_row:integer p:dim first_column:integer",
    .accumulates = BT_BIT(0),
    .unsplit = "fwpc",
    .linear = true,
    .run = run_backward,
};

bt_value bt_pad(bt_graph *g, bt_value x, int dim, bt_padding rows, bt_padding columns)
{
    const bt_shape block = bt_shape_of(g, x);
    const bt_dim own_rows = block.dims[dim], own_columns = block.dims[block.rank - 1];
    if (rows.before + rows.after + columns.before + columns.after == 0)
        return x;
    bt_node node = {&bt_op_pad, .in = {x}};
    node.attributes[LEADING_RANK].integer = dim;
    node.attributes[ROWS].dim = (bt_dim){rows.before + own_rows.size + rows.after, own_rows.role};
    node.attributes[FIRST_ROW].integer = rows.before;
    node.attributes[COLUMNS].dim =
        (bt_dim){columns.before + own_columns.size + columns.after, own_columns.role};
    node.attributes[FIRST_COLUMN].integer = columns.before;
    if (columns.before + columns.after == 0)
        strcpy(node.form.signature, "AfB -> AwB");
    return bt_emit(g, node).out[0];
}
