/* Data movement: transpose, reshape, cut and concatenate. */
#include <string.h>

#include "ops/fusions.h"
#include "ops/primitive.h"

bt_value bt_transpose(bt_graph *g, bt_value x, int dim, int other)
{
    dim = bt_dim_index(g, x, dim, __func__);
    other = bt_dim_index(g, x, other, __func__);
    const bt_type before = *bt_type_of(g, x);
    bt_type after = before;
    bt_term from = bt_plain_term(&before), to = from;
    after.shape.dims[dim] = before.shape.dims[other];
    after.shape.dims[other] = before.shape.dims[dim];
    from.letters[dim] = to.letters[other];
    from.letters[other] = to.letters[dim];
    return bt_rearrange(g, x, from.letters, to.letters, after);
}

static bt_fault run_reshape(const bt_call *call)
{
    size_t bytes = bt_dtype_bytes(call->node->shared_dtype);
    for (const char *letter = "AXB"; *letter; letter++)
        bytes *= (size_t)bt_size(call, *letter);
    bt_copy_args args = {1, bytes, call->in[0], .to = call->out[0]};
    return args.from == args.to ? NULL : BT_LAUNCH(call, copy, &args);
}

static void reshape_gradient(bt_graph *g, const bt_node *node, const bt_value *d_out,
                             bt_value *d_in)
{
    d_in[0] = bt_reshape(g, d_out[0], bt_shape_of(g, node->in[0]));
}

const bt_op bt_op_reshape = {
    .name = "reshape",
    .signature = "AXB -> AYB",
    .attributes = "A:rank B:rank",
    .reuses = {BT_BIT(0)},
    .views = true,
    .cheap = true,
    .any_dtype = true,
    .unsplit = "XY",
    .linear = true,
    .gradient = reshape_gradient,
    .run = run_reshape,
};

bt_node bt_copy_node(const bt_graph *g, bt_value from, bt_value to)
{
    const int rank = bt_type_of(g, from)->shape.rank;
    return (bt_node){&bt_op_reshape, {from}, {to}, {{rank}, {0}}, .origin = g->origin};
}

static bool same_dim(bt_dim a, bt_dim b)
{
    return a.size == b.size && a.role == b.role;
}

bt_value bt_reshape(bt_graph *g, bt_value x, bt_shape shape)
{
    const bt_type before = *bt_type_of(g, x), after = {before.dtype, shape};
    if (!bt_type_check(g, &after) || bt_type_equal(&before, &after))
        return bt_graph_failed(g) ? BT_NONE : x;
    if (bt_shape_elements(&shape) != bt_shape_elements(&before.shape))
        return bt_graph_fail(g, "bt_reshape cannot turn %s into %s", bt_type_text(&before).text,
                             bt_type_text(&after).text);
    int most = BT_MIN(shape.rank, before.shape.rank), leading = 0, trailing = 0;
    while (leading < most && same_dim(shape.dims[leading], before.shape.dims[leading]))
        leading++;
    while (leading + trailing < most &&
           same_dim(shape.dims[shape.rank - 1 - trailing],
                    before.shape.dims[before.shape.rank - 1 - trailing]))
        trailing++;
    return bt_emit_as(
        g, (bt_node){&bt_op_reshape, .in = {x}, .attributes = {{leading}, {trailing}}}, after);
}

/* The [w]hole dim is the [f]irst part and then the [r]est. */
enum { LEADING_RANK, FIRST, REST, WHOLE };
static const char part_attributes[] = "A:rank f:dim r:dim w:dim";

/* The copy of part 0 or 1 out of the whole. */
static bt_copy_args extraction(const bt_call *call, const void *whole, int part, void *to)
{
    size_t unit = (size_t)bt_size(call, 'B') * bt_dtype_bytes(call->node->shared_dtype);
    size_t run = (size_t)bt_size(call, "fr"[part]) * unit;
    size_t stride = (size_t)bt_size(call, 'w') * unit;
    const char *from = (const char *)whole + (part ? stride - run : 0);
    return (bt_copy_args){(size_t)bt_size(call, 'A'), run, from, stride, to, run};
}

static bt_fault run_cut(const bt_call *call)
{
    bt_fault fault = NULL;
    for (int part = 0; part < 2 && !fault; part++) {
        bt_copy_args args = extraction(call, call->in[0], part, call->out[part]);
        fault = args.to ? BT_LAUNCH(call, copy, &args) : NULL;
    }
    return fault;
}

static bt_fault run_concatenate(const bt_call *call)
{
    bt_fault fault = NULL;
    for (int part = 0; part < 2 && !fault; part++) {
        bt_copy_args args = bt_copy_reversed(extraction(call, call->out[0], part, call->in[part]));
        fault = BT_LAUNCH(call, copy, &args);
    }
    return fault;
}

static void cut_gradient(bt_graph *g, const bt_node *node, const bt_value *d_out, bt_value *d_in)
{
    bt_node backward = *node;
    backward.op = &bt_op_concatenate;
    for (int part = 0; part < 2; part++) {
        bt_type type = *bt_type_of(g, node->out[part]);
        backward.in[part] = d_out[part] ? d_out[part] : bt_full(g, type.dtype, type.shape, 0);
    }
    d_in[0] = bt_emit(g, backward).out[0];
}

static void concatenate_gradient(bt_graph *g, const bt_node *node, const bt_value *d_out,
                                 bt_value *d_in)
{
    bt_node backward = {&bt_op_cut, .in = {d_out[0]}};
    memcpy(backward.attributes, node->attributes, sizeof backward.attributes);
    backward = bt_emit(g, backward);
    d_in[0] = backward.out[0];
    d_in[1] = backward.out[1];
}

const bt_op bt_op_cut = {
    .name = "cut",
    .signature = "AwB -> AfB?, ArB?",
    .attributes = part_attributes,
    .cheap = true,
    .any_dtype = true,
    .unsplit = "wfr",
    .linear = true,
    .gradient = cut_gradient,
    .run = run_cut,
};

const bt_op bt_op_concatenate = {
    .name = "concatenate",
    .signature = "AfB, ArB -> AwB",
    .attributes = part_attributes,
    .cheap = true,
    .any_dtype = true,
    .unsplit = "wfr",
    .linear = true,
    .gradient = concatenate_gradient,
    .run = run_concatenate,
};

/* Each part is a slice of its operand, which starts where these attributes say. */
enum { STARTS = WHOLE + 1 };

static bt_fault run_concatenate_slices(const bt_call *call)
{
    const bt_attribute *given = call->node->attributes;
    const size_t unit = (size_t)bt_size(call, 'B') * bt_dtype_bytes(call->node->shared_dtype);
    char *to = call->out[0];
    bt_fault fault = NULL;
    for (int part = 0; part < 2 && !fault; part++) {
        const bt_copy_args args = {
            .rows = (size_t)bt_size(call, 'A'),
            .row_bytes = (size_t)given[FIRST + part].integer * unit,
            .from = (const char *)call->in[part] + (size_t)given[STARTS + part].integer * unit,
            .from_stride = (size_t)bt_size(call, "uv"[part]) * unit,
            .to = to,
            .to_stride = (size_t)bt_size(call, 'w') * unit,
        };
        fault = BT_LAUNCH(call, copy, &args);
        to += args.row_bytes;
    }
    return fault;
}

const bt_op bt_op_concatenate_slices = {
    .name = "concatenate_slices",
    .signature = "AuB, AvB -> AwB",
    .attributes = "A:rank first:integer rest:integer w:dim first_at:integer rest_at:integer",
    .any_dtype = true,
    .run = run_concatenate_slices,
};

bool bt_concatenate_take_cut(bt_node *reader, int part, const bt_node *cut)
{
    bt_attribute *own = reader->attributes;
    if (cut->op != &bt_op_cut || cut->attributes[LEADING_RANK].integer != own[LEADING_RANK].integer)
        return false;
    if (reader->op == &bt_op_concatenate) {
        reader->op = &bt_op_concatenate_slices;
        for (int i = 0; i < 2; i++) {
            own[FIRST + i] = (bt_attribute){.integer = own[FIRST + i].dim.size};
            own[STARTS + i].integer = 0;
        }
    }
    if (reader->in[part] == cut->out[1])
        own[STARTS + part].integer = cut->attributes[FIRST].dim.size;
    reader->in[part] = cut->in[0];
    return true;
}

static bt_node with_parts(bt_node node, int dim, bt_dim first, bt_dim rest)
{
    node.attributes[LEADING_RANK].integer = dim;
    node.attributes[FIRST].dim = first;
    node.attributes[REST].dim = rest;
    node.attributes[WHOLE].dim = (bt_dim){first.size + rest.size, first.role};
    return node;
}

bt_parts bt_cut(bt_graph *g, bt_value x, int dim, int64_t size)
{
    dim = bt_dim_index(g, x, dim, __func__);
    bt_dim whole = bt_shape_of(g, x).dims[dim];
    if (size < 1 || size >= whole.size)
        return (bt_parts){.first =
                              bt_graph_fail(g, "bt_cut cannot cut dim %d of %s after %lld", dim,
                                            bt_type_text(bt_type_of(g, x)).text, (long long)size)};
    bt_node node = with_parts((bt_node){&bt_op_cut, .in = {x}}, dim, (bt_dim){size, whole.role},
                              (bt_dim){whole.size - size, whole.role});
    node = bt_emit(g, node);
    return (bt_parts){node.out[0], node.out[1]};
}

bt_value bt_slice(bt_graph *g, bt_value x, int dim, int64_t start, int64_t end)
{
    dim = bt_dim_index(g, x, dim, __func__);
    int64_t size = bt_shape_of(g, x).dims[dim].size;
    if (start < 0 || end <= start || end > size)
        return bt_graph_fail(g, "bt_slice cannot take %lld to %lld from dim %d of %s",
                             (long long)start, (long long)end, dim,
                             bt_type_text(bt_type_of(g, x)).text);
    if (end < size)
        x = bt_cut(g, x, dim, end).first;
    return start > 0 ? bt_cut(g, x, dim, start).rest : x;
}

bt_value bt_concatenate(bt_graph *g, bt_value a, bt_value b, int dim)
{
    dim = bt_dim_index(g, a, dim, __func__);
    bt_node node = with_parts((bt_node){&bt_op_concatenate, .in = {a, b}}, dim,
                              bt_shape_of(g, a).dims[dim], bt_shape_of(g, b).dims[dim]);
    return bt_emit(g, node).out[0];
}
