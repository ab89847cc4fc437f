/* Reductions: sums and maxima over a run of neighbouring dims. */
#include <string.h>

#include "ops/primitive.h"

static bt_reduce_args args_of(const bt_call *call)
{
    bt_term x = bt_signature_term(call->node, 0), y = bt_signature_term(call->node, BT_RESIDUAL(0));
    bt_reduce_args args = {
        .kind = (bt_reduction_kind)call->node->attributes[BT_REDUCE_KIND].integer,
        .x_type = bt_element_of(x.dtype),
        .y_type = bt_element_of(y.dtype),
        .outer = 1,
        .length = 1,
        .inner = 1,
        .x = call->in[0],
        .y = call->out[0],
    };
    int64_t *kept = &args.outer;
    for (const char *letter = x.letters; *letter; letter++) {
        bool reduced = !strchr(y.letters, *letter);
        kept = reduced ? &args.inner : kept;
        *(reduced ? &args.length : kept) *= bt_size(call, *letter);
    }
    return args;
}

static bt_fault run(const bt_call *call)
{
    bt_reduce_args args = args_of(call);
    return BT_LAUNCH(call, reduce, &args);
}

static size_t workspace(const bt_call *call)
{
    bt_reduce_args args = args_of(call);
    return bt_reduce_workspace(&args, call->target);
}

static bt_step_id formula(bt_formula *f, const bt_node *node, const bt_step_id *in)
{
    bt_function function = node->op == &bt_op_sum ? BT_FUNCTION_ADD : BT_FUNCTION_MAXIMUM;
    return bt_formula_add(f, (bt_step){BT_STEP_REDUCE, function, .operands = {in[0]}});
}

/* Broadcasts a tensor like the node's result to the shape of its operand. */
static bt_value spread(bt_graph *g, const bt_node *node, bt_value like_result)
{
    bt_type type = {bt_dtype_of(g, like_result), bt_shape_of(g, node->in[0])};
    return bt_rearrange(g, like_result, bt_signature_term(node, BT_RESIDUAL(0)).letters,
                        bt_signature_term(node, 0).letters, type);
}

static void sum_gradient(bt_graph *g, const bt_node *node, const bt_value *d_out, bt_value *d_in)
{
    d_in[0] = spread(g, node, d_out[0]);
}

/* It finds the maximum again: an operand that is recomputed may differ in its last bits. */
static void maximum_gradient(bt_graph *g, const bt_node *node, const bt_value *d_out,
                             bt_value *d_in)
{
    bt_value chosen = bt_equal(g, node->in[0], spread(g, node, bt_emit(g, *node).out[0]));
    bt_value ties =
        bt_sum_to(g, chosen, bt_signature_term(node, 0).letters,
                  bt_signature_term(node, BT_RESIDUAL(0)).letters, bt_shape_of(g, node->out[0]));
    bt_value share = bt_multiply(g, d_out[0], bt_divide(g, bt_constant(g, 1), ties));
    d_in[0] = bt_multiply(g, spread(g, node, share), chosen);
}

const bt_op bt_op_sum = {
    .name = "sum",
    .attributes = "kind:integer",
    .linear = true,
    .gradient = sum_gradient,
    .formula = formula,
    .run = run,
    .workspace = workspace,
};

const bt_op bt_op_maximum = {
    .name = "maximum",
    .attributes = "kind:integer",
    .gradient = maximum_gradient,
    .formula = formula,
    .run = run,
    .workspace = workspace,
};

static bt_dtype result_dtype(bt_reduction_kind kind, bt_dtype dtype)
{
    if (kind == BT_REDUCE_SUM)
        return bt_dtype_is_real(dtype) ? BT_F32 : BT_I64;
    return kind == BT_REDUCE_ARGMAX ? BT_I32 : dtype;
}

/* Reduces the dims from `first` to before `end`. */
static bt_value emit_reduce(bt_graph *g, bt_reduction_kind kind, bt_value x, int first, int end,
                            bool keep)
{
    bt_node node = {kind == BT_REDUCE_SUM ? &bt_op_sum : &bt_op_maximum, .in = {x},
                    .attributes = {{kind}}};
    bt_term from = bt_plain_term(bt_type_of(g, x));
    char to[BT_MAX_RANK + 1] = "", *next = to;
    for (int dim = 0; from.letters[dim]; dim++) {
        if (dim < first || dim >= end)
            *next++ = from.letters[dim];
        else if (keep)
            *next++ = '1';
    }
    if (kind != BT_REDUCE_SUM)
        memcpy(node.form.unsplit, from.letters + first, (size_t)(end - first));
    bt_form_add(&node.form, from.letters, from.dtype);
    bt_form_begin_outputs(&node.form);
    bt_form_add(&node.form, to, result_dtype(kind, from.dtype));
    return bt_emit(g, node).out[0];
}

bt_value bt_sum_to(bt_graph *g, bt_value x, const char *from, const char *to, bt_shape shape)
{
    char left[BT_MAX_RANK + 1] = "";
    memcpy(left, from, strlen(from) + 1);
    for (int end = (int)strlen(from), first; end > 0; end = first < end ? first : end - 1) {
        for (first = end; first > 0 && (left[first - 1] == '1' || !strchr(to, left[first - 1]));)
            first--;
        if (first == end)
            continue;
        bool keep = strlen(to) == strlen(from) && strspn(to + first, "1") >= (size_t)(end - first);
        x = emit_reduce(g, BT_REDUCE_SUM, x, first, end, keep);
        if (keep)
            memset(left + first, '1', (size_t)(end - first));
        else
            memmove(left + first, left + end, strlen(left + end) + 1);
    }
    return bt_rearrange(g, x, left, to, (bt_type){bt_dtype_of(g, x), shape});
}

int bt_dim_index(bt_graph *g, bt_value x, int dim, const char *caller)
{
    int rank = bt_shape_of(g, bt_required(g, x, caller)).rank;
    if (dim >= -rank && dim < rank)
        return dim < 0 ? dim + rank : dim;
    bt_graph_fail(g, "%s: %s has no dim %d", caller, bt_type_text(bt_type_of(g, x)).text, dim);
    return 0;
}

bt_value bt_sum(bt_graph *g, bt_value x, int dim, bool keep)
{
    dim = bt_dim_index(g, x, dim, __func__);
    return emit_reduce(g, BT_REDUCE_SUM, x, dim, dim + 1, keep);
}

bt_value bt_mean(bt_graph *g, bt_value x, int dim, bool keep)
{
    dim = bt_dim_index(g, x, dim, __func__);
    bt_value sum = bt_cast(g, bt_sum(g, x, dim, keep), BT_F32);
    return bt_times(g, sum, 1 / (double)BT_MAX(bt_shape_of(g, x).dims[dim].size, 1));
}

bt_value bt_max(bt_graph *g, bt_value x, int dim, bool keep)
{
    dim = bt_dim_index(g, x, dim, __func__);
    return emit_reduce(g, BT_REDUCE_MAXIMUM, x, dim, dim + 1, keep);
}

bt_value bt_argmax(bt_graph *g, bt_value x, int dim)
{
    dim = bt_dim_index(g, x, dim, __func__);
    return emit_reduce(g, BT_REDUCE_ARGMAX, x, dim, dim + 1, false);
}

bt_value bt_sum_all(bt_graph *g, bt_value x)
{
    return emit_reduce(g, BT_REDUCE_SUM, x, 0, bt_shape_of(g, x).rank, false);
}
