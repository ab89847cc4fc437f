/* Constants, addition, scaling and casts, in the same-shape forms that other ops can fuse. */
#include "ops/primitive.h"

static bt_fault run_constant(const bt_call *call)
{
    bt_fill_args args = {
        .type = BT_REAL_F32,
        .count = 1,
        .mean = (float)call->node->attributes[0].real,
        .y = call->out[0],
    };
    return BT_LAUNCH(call, fill, &args);
}

static bt_step_id constant_formula(bt_formula *f, const bt_node *node, const bt_step_id *in)
{
    (void)in;
    return bt_formula_number(f, node->attributes[0].real);
}

const bt_op bt_op_constant = {
    .name = "constant",
    .signature = "-> :f32",
    .attributes = "value:real",
    .formula = constant_formula,
    .run = run_constant,
};

bt_value bt_constant(bt_graph *g, double value)
{
    return bt_emit(g, (bt_node){&bt_op_constant, .attributes = {{.real = value}}}).out[0];
}

static bt_fault run_clear(const bt_call *call)
{
    bt_fill_args args = {.type = call->type, .count = bt_size(call, 'A'), .y = call->out[0]};
    return BT_LAUNCH(call, fill, &args);
}

static bt_step_id clear_formula(bt_formula *f, const bt_node *node, const bt_step_id *in)
{
    (void)node, (void)in;
    return bt_formula_number(f, 0);
}

const bt_op bt_op_clear = {
    .name = "clear",
    .signature = "A -> A",
    .reuses = {BT_BIT(0)},
    .formula = clear_formula,
    .run = run_clear,
};

bt_value bt_clear(bt_graph *g, bt_value x)
{
    return bt_emit(g, (bt_node){&bt_op_clear, .in = {x}}).out[0];
}

static bt_fault combine(const bt_call *call, bt_real y_type, const float *scale,
                        const void *residual)
{
    bt_scale_args args = {
        .x_type = call->type,
        .y_type = y_type,
        .count = bt_size(call, 'A'),
        .x = call->in[0],
        .factor = 1,
        .scale = scale,
        .addend = residual,
        .y = call->out[0],
    };
    return BT_LAUNCH(call, scale, &args);
}

static bt_fault run_add(const bt_call *call)
{
    return combine(call, call->type, NULL, call->in[1]);
}

static void add_gradient(bt_graph *g, const bt_node *node, const bt_value *d_out, bt_value *d_in)
{
    (void)g, (void)node;
    d_in[0] = d_in[1] = d_out[0];
}

static bt_step_id add_formula(bt_formula *f, const bt_node *node, const bt_step_id *in)
{
    (void)node;
    return BT_APPLY(f, ADD, in[0], in[1]);
}

const bt_op bt_op_add = {
    .name = "add",
    .signature = "A, A -> A",
    .reuses = {BT_BIT(0) | BT_BIT(1)},
    .linear = true,
    .gradient = add_gradient,
    .formula = add_formula,
    .run = run_add,
};

bt_value bt_add(bt_graph *g, bt_value a, bt_value b)
{
    if (bt_type_equal(bt_type_of(g, a), bt_type_of(g, b)) && bt_dtype_is_native(bt_dtype_of(g, a)))
        return bt_emit(g, (bt_node){&bt_op_add, .in = {a, b}}).out[0];
    return bt_map(g, BT_FUNCTION_ADD, a, bt_required(g, b, __func__), BT_NONE, 0);
}

void bt_accumulate(bt_graph *g, bt_value input, bt_value term)
{
    const bt_graph_io *io = bt_graph_io_of(g, input);
    bt_overwrite(g, input, bt_add(g, io && io->out ? io->out : input, term));
}

static bt_fault run_scale(const bt_call *call)
{
    return combine(call, call->type, call->in[1], call->in[BT_RESIDUAL(0)]);
}

static bt_step_id scale_formula(bt_formula *f, const bt_node *node, const bt_step_id *in)
{
    (void)node;
    return BT_APPLY(f, MULTIPLY, in[0], in[1]);
}

const bt_op bt_op_scale = {
    .name = "scale",
    .signature = "A, :f32 -> A",
    .accumulates = BT_BIT(0),
    .reuses = {BT_BIT(0)},
    .formula = scale_formula,
    .run = run_scale,
};

bt_value bt_scale(bt_graph *g, bt_value x, bt_value factor)
{
    return factor == g->unit ? x : bt_emit(g, (bt_node){&bt_op_scale, .in = {x, factor}}).out[0];
}

static bt_fault run_to_f32(const bt_call *call)
{
    return combine(call, BT_REAL_F32, NULL, call->in[BT_RESIDUAL(0)]);
}

static bt_fault run_to_bf16(const bt_call *call)
{
    return combine(call, BT_REAL_BF16, NULL, call->in[BT_RESIDUAL(0)]);
}

/* Differentiation casts every contribution to its value's dtype. */
static void cast_gradient(bt_graph *g, const bt_node *node, const bt_value *d_out, bt_value *d_in)
{
    (void)g, (void)node;
    d_in[0] = d_out[0];
}

static bt_step_id cast_formula(bt_formula *f, const bt_node *node, const bt_step_id *in)
{
    return node->op == &bt_op_to_f32 ? in[0] : bt_formula_round(f, in[0], BT_BF16);
}

const bt_op bt_op_to_f32 = {
    .name = "to_f32",
    .signature = "A -> A:f32",
    .accumulates = BT_BIT(0),
    .cheap = true,
    .linear = true,
    .gradient = cast_gradient,
    .formula = cast_formula,
    .run = run_to_f32,
};

const bt_op bt_op_to_bf16 = {
    .name = "to_bf16",
    .signature = "A -> A:bf16",
    .accumulates = BT_BIT(0),
    .linear = true,
    .gradient = cast_gradient,
    .formula = cast_formula,
    .run = run_to_bf16,
};

bt_value bt_cast(bt_graph *g, bt_value x, bt_dtype dtype)
{
    bt_type type = {dtype, bt_shape_of(g, x)};
    if (!bt_type_check(g, &type) || bt_dtype_of(g, x) == dtype)
        return bt_graph_failed(g) ? BT_NONE : x;
    if (!bt_dtype_is_native(dtype) || !bt_dtype_is_native(bt_dtype_of(g, x)))
        return bt_rearrange(g, x, bt_plain_term(&type).letters, bt_plain_term(&type).letters, type);
    return bt_emit(g, (bt_node){dtype == BT_F32 ? &bt_op_to_f32 : &bt_op_to_bf16, .in = {x}})
        .out[0];
}
