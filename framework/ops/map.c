/* Element-wise functions. The three ops differ only in what they do to partial sums. */
#include <string.h>

#include "ops/primitive.h"

_Static_assert((int)BT_MAX_RANK <= (int)BT_STRIDED_RANK_MAX, "a map takes any tensor");

static int64_t stride_of(const bt_node *node, const char *letters, char letter)
{
    const char *place = strchr(letters, letter);
    int64_t stride = place != NULL;
    while (place && *++place)
        stride *= bt_node_extent(node, *place);
    return stride;
}

/* Dims that are contiguous in every operand are merged. */
static void add_dim(bt_map_args *args, int64_t size, const int64_t *strides)
{
    bool joins = args->rank > 0;
    for (int i = 0; i < BT_MAP_OPERANDS && joins; i++)
        joins = args->operands[i].strides[args->rank - 1] == size * strides[i];
    if (!joins)
        args->sizes[args->rank++] = 1;
    args->sizes[args->rank - 1] *= size;
    for (int i = 0; i < BT_MAP_OPERANDS; i++)
        args->operands[i].strides[args->rank - 1] = strides[i];
}

static bt_fault run(const bt_call *call)
{
    const bt_node *node = call->node;
    bt_term result = bt_signature_term(node, BT_RESIDUAL(0)), terms[BT_MAP_OPERANDS];
    bt_map_args args = {
        .function = (bt_function)node->attributes[BT_MAP_FUNCTION].integer,
        .number = node->attributes[BT_MAP_NUMBER].real,
        .y_type = bt_element_of(result.dtype),
        .y = call->out[0],
    };
    args.integers = !bt_dtype_is_real(result.dtype);
    for (int i = 0; i < BT_MAP_OPERANDS; i++) {
        terms[i] = bt_signature_term(node, i);
        args.operands[i] = (bt_strided){call->in[i], .type = bt_element_of(terms[i].dtype)};
        args.integers &= !call->in[i] || !bt_dtype_is_real(terms[i].dtype);
    }
    for (const char *letter = result.letters; *letter; letter++) {
        int64_t strides[BT_MAP_OPERANDS];
        for (int i = 0; i < BT_MAP_OPERANDS; i++)
            strides[i] = stride_of(node, terms[i].letters, *letter);
        if (bt_node_extent(node, *letter) > 1)
            add_dim(&args, bt_node_extent(node, *letter), strides);
    }
    if (args.rank == 0)
        args.sizes[args.rank++] = 1;
    return BT_LAUNCH(call, map, &args);
}

static bool may_reuse(const bt_node *node, int output, int operand)
{
    bt_term from = bt_signature_term(node, operand),
            to = bt_signature_term(node, BT_RESIDUAL(output));
    return from.dtype == to.dtype && strcmp(from.letters, to.letters) == 0;
}

/* A negative base has a power only where the exponent is whole. */
static bt_step_id power_formula(bt_formula *f, bt_step_id x, double exponent)
{
    if (exponent == 0)
        return bt_formula_number(f, 1);
    bt_step_id base = exponent == trunc(exponent) ? BT_APPLY(f, ABS, x) : x;
    bt_step_id y = BT_APPLY(f, EXP, bt_formula_times(f, BT_APPLY(f, LOG, base), exponent));
    if (fabs(fmod(exponent, 2)) != 1)
        return y;
    bt_step_id negative = BT_APPLY(f, LESS, x, bt_formula_number(f, 0));
    return BT_APPLY(f, SELECT, negative, bt_formula_times(f, y, -1), y);
}

static bt_step_id formula(bt_formula *f, const bt_node *node, const bt_step_id *in)
{
    bt_function function = (bt_function)node->attributes[BT_MAP_FUNCTION].integer;
    double number = node->attributes[BT_MAP_NUMBER].real;
    if (function == BT_FUNCTION_POWER)
        return power_formula(f, in[0], number);
    bt_step step = {BT_STEP_APPLY, .function = function};
    for (int i = 0; i < BT_MAP_OPERANDS; i++)
        step.operands[i] = in[i] || i == BT_MAP_OPERANDS - 1 ? in[i] : bt_formula_number(f, number);
    bt_step_id y = bt_formula_add(f, step);
    bt_dtype dtype = bt_signature_term(node, BT_RESIDUAL(0)).dtype;
    bool casts = function == BT_FUNCTION_COPY && dtype != bt_signature_term(node, 0).dtype;
    return casts || dtype == BT_BOOL ? bt_formula_round(f, y, dtype) : y;
}

#define MAP_OP(op_name, ...)                                                                       \
    const bt_op bt_op_##op_name = {                                                                \
        .name = #op_name,                                                                          \
        .attributes = "function:integer number:real detached:integer",                             \
        .reuses = {BT_BIT(BT_MAP_OPERANDS) - 1},                                                   \
        .may_reuse = may_reuse,                                                                    \
        .cheap = true,                                                                             \
        .gradient = bt_map_gradient,                                                               \
        .formula = formula,                                                                        \
        .run = run,                                                                                \
        __VA_ARGS__,                                                                               \
    }

MAP_OP(map, .linear = false);
MAP_OP(linear_map, .linear = true);
MAP_OP(multiply, .proportional = BT_BIT(0) | BT_BIT(1));

static const bt_op *op_for(bt_function function, bt_value b, bt_dtype dtype)
{
    if (function == BT_FUNCTION_MULTIPLY)
        return &bt_op_multiply;
    bool sums = b && (function == BT_FUNCTION_ADD || function == BT_FUNCTION_SUBTRACT);
    return sums || (function == BT_FUNCTION_COPY && bt_dtype_is_real(dtype)) ? &bt_op_linear_map
                                                                             : &bt_op_map;
}

bt_term bt_plain_term(const bt_type *type)
{
    bt_term term = {.dtype = type->dtype};
    for (int dim = 0; dim < type->shape.rank; dim++)
        term.letters[dim] = (char)('a' + dim);
    return term;
}

bt_value bt_rearrange(bt_graph *g, bt_value x, const char *from, const char *to, bt_type type)
{
    if (strcmp(from, to) == 0 && bt_type_equal(bt_type_of(g, x), &type))
        return x;
    bt_node node = {op_for(BT_FUNCTION_COPY, BT_NONE, type.dtype), .in = {x}};
    bt_form_add(&node.form, from, bt_dtype_of(g, x));
    bt_form_begin_outputs(&node.form);
    bt_form_add(&node.form, to, type.dtype);
    return bt_emit_as(g, node, type);
}

bt_value bt_full(bt_graph *g, bt_dtype dtype, bt_shape shape, double value)
{
    bt_type type = {dtype, shape};
    if (!bt_type_check(g, &type))
        return BT_NONE;
    bt_node node = {&bt_op_map, .attributes = {[BT_MAP_NUMBER] = {.real = value}}};
    bt_form_begin_outputs(&node.form);
    bt_form_add(&node.form, bt_plain_term(&type).letters, dtype);
    return bt_emit_as(g, node, type);
}

static bool repeats(bt_dim dim)
{
    return dim.size == 1 && dim.role == BT_ROLE_NONE;
}

/* Widens `shape` so that the operand broadcasts to it. */
static bool meet(bt_shape *shape, const bt_shape *operand)
{
    bt_shape longer = operand->rank > shape->rank ? *operand : *shape;
    const bt_shape shorter = operand->rank > shape->rank ? *shape : *operand;
    for (int i = 1; i <= shorter.rank; i++) {
        bt_dim *dim = &longer.dims[longer.rank - i], other = shorter.dims[shorter.rank - i];
        if (repeats(*dim))
            *dim = other;
        else if (!repeats(other) && (dim->size != other.size || dim->role != other.role))
            return false;
    }
    *shape = longer;
    return true;
}

static bt_term term_within(const bt_type *operand, const bt_shape *shape)
{
    bt_term term = {.dtype = operand->dtype};
    for (int i = 0, dim = shape->rank - operand->shape.rank; i < operand->shape.rank; i++, dim++)
        term.letters[i] =
            (char)(repeats(operand->shape.dims[i]) && !repeats(shape->dims[dim]) ? '1' : 'a' + dim);
    return term;
}

bt_value bt_broadcast(bt_graph *g, bt_value x, bt_shape shape)
{
    bt_type own = *bt_type_of(g, x), type = {own.dtype, shape};
    if (!bt_type_check(g, &type))
        return BT_NONE;
    if (!meet(&shape, &own.shape) || !bt_shape_equal(&shape, &type.shape))
        return bt_graph_fail(g, "bt_broadcast cannot repeat %s to fill %s", bt_type_text(&own).text,
                             bt_type_text(&type).text);
    return bt_rearrange(g, x, term_within(&own, &shape).letters, bt_plain_term(&type).letters,
                        type);
}

static bt_type promote(bt_type a, bt_type b)
{
    static const int widths[] = {
        [BT_BOOL] = 0, [BT_I32] = 1, [BT_I64] = 2, [BT_F16] = 3, [BT_BF16] = 3, [BT_F32] = 4};
    if (bt_dtype_is_real(a.dtype) && bt_dtype_is_real(b.dtype) && !a.shape.rank != !b.shape.rank)
        return a.shape.rank ? a : b;
    if (a.dtype != b.dtype && widths[a.dtype] == widths[b.dtype])
        a.dtype = BT_F32;
    return widths[a.dtype] >= widths[b.dtype] ? a : b;
}

static bt_dtype result_dtype(const bt_graph *g, const bt_node *node, bt_function function)
{
    if (function >= BT_FUNCTION_LESS && function <= BT_FUNCTION_EQUAL)
        return BT_BOOL;
    bt_type widest = {BT_BOOL, BT_SCALAR};
    for (int i = function == BT_FUNCTION_SELECT; i < BT_MAP_OPERANDS; i++)
        if (node->in[i])
            widest = promote(widest, *bt_type_of(g, node->in[i]));
    double number = node->attributes[BT_MAP_NUMBER].real;
    bool exact = function <= BT_FUNCTION_SIGN && number == trunc(number) && fabs(number) < 0x1p53;
    return exact || bt_dtype_is_real(widest.dtype) ? widest.dtype : BT_F32;
}

static const char *name_of(bt_function function)
{
    static const char *const names[] = {"copy",    "add",  "subtract",   "multiply", "maximum",
                                        "minimum", "less", "less_equal", "equal",    "select"};
    return function < BT_COUNT(names) ? names[function] : "divide";
}

bt_value bt_map(bt_graph *g, bt_function function, bt_value a, bt_value b, bt_value c,
                double number)
{
    bt_node node = {.in = {a, b, c}, .attributes = {{function}, {.real = number}}};
    bt_type type = {result_dtype(g, &node, function), bt_shape_of(g, a)};
    for (int i = 1; i < BT_MAP_OPERANDS; i++) {
        const bt_type *operand = bt_type_of(g, node.in[i]);
        if (!meet(&type.shape, &operand->shape))
            return bt_graph_fail(g, "bt_%s cannot broadcast %s against %s", name_of(function),
                                 bt_type_text(bt_type_of(g, node.in[i - 1])).text,
                                 bt_type_text(operand).text);
    }
    for (int i = 0; i < BT_MAP_OPERANDS && (i == 0 || node.in[i]); i++) {
        bt_term term = term_within(bt_type_of(g, node.in[i]), &type.shape);
        bt_form_add(&node.form, term.letters, term.dtype);
    }
    bt_form_begin_outputs(&node.form);
    bt_form_add(&node.form, bt_plain_term(&type).letters, type.dtype);
    node.op = op_for(function, b, type.dtype);
    return bt_emit_as(g, node, type);
}
