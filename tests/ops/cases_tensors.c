/* The cases of element-wise ops, reductions, indexing and matmuls. */
#include "passes/passes.h"
#include "tests/ops/case_builders.h"

/* count */
static bt_value arithmetic(bt_graph *g, const int64_t *n)
{
    bt_value a = operand(g, "a", BT_DIMS(dim(n[0]))), b = operand(g, "b", BT_DIMS(dim(n[0])));
    bt_value sum = bt_add(g, bt_add(g, a, b), a);
    return bt_cast(g, bt_add(g, sum, sum), BT_F32);
}

/* rows, width */
static bt_value functions(bt_graph *g, const int64_t *n)
{
    bt_value x = bt_cast(g, operand(g, "x", BT_DIMS(batch(n[0]), dim(n[1]))), BT_F32);
    bt_value row = bt_coefficients(g, "row", BT_DIMS(dim(n[1])), 1);
    bt_value column = bt_coefficients(g, "column", BT_DIMS(batch(n[0]), dim(1)), 3);
    bt_value positive = bt_plus(g, bt_power(g, x, 2), 1);
    const bt_value terms[] = {
        bt_multiply(g, bt_tanh(g, x), row),
        bt_divide(g, bt_sigmoid(g, x), column),
        bt_subtract(g, bt_erf(g, x), row),
        bt_add(g, bt_sin(g, x), bt_cos(g, column)),
        bt_exp(g, bt_times(g, bt_abs(g, positive), -0.5)),
        bt_multiply(g, bt_log_e(g, positive), bt_rsqrt(g, positive)),
        bt_maximum(g, bt_sqrt(g, positive), bt_times(g, row, 0.1)),
        bt_minimum(g, bt_power(g, positive, -1.5), column),
        bt_select(g, bt_less(g, ids(g, "ids", BT_DIMS(dim(n[1])), 0, 2), bt_constant(g, 1)), x,
                  column),
    };
    for (size_t i = 0; i < BT_COUNT(terms); i++)
        x = bt_add(g, x, terms[i]);
    return x;
}

/* three sizes, the dim */
static bt_value reductions(bt_graph *g, const int64_t *n)
{
    bt_value x = operand(g, "x", BT_DIMS(dim(n[0]), dim(n[1]), dim(n[2])));
    int along = (int)n[3];
    /* The softmax does not depend on the maximum, so ties and swaps of it cannot show. */
    bt_value wide = bt_cast(g, x, BT_F32);
    bt_value powers = bt_exp(g, bt_subtract(g, wide, bt_max(g, wide, along, true)));
    bt_value softmax = bt_divide(g, powers, bt_sum(g, powers, along, true));
    bt_output(g, "chosen", bt_argmax(g, x, along));
    bt_output(g, "total", bt_sum_all(g, bt_abs(g, x)));
    return bt_add(g, softmax, bt_mean(g, x, along, true));
}

/* three sizes */
static bt_value arranging(bt_graph *g, const int64_t *n)
{
    bt_value x = operand(g, "x", BT_DIMS(dim(n[0]), dim(n[1]), dim(n[2])));
    bt_value turned = bt_transpose(g, x, 0, -1);
    bt_value joined = bt_concatenate(g, bt_slice(g, turned, 1, 1, n[1] - 1), turned, 1);
    bt_value flat = bt_reshape(g, joined, BT_DIMS(dim(n[2]), dim((2 * n[1] - 2) * n[0])));
    bt_output(g, "joined", bt_times(g, joined, 2));
    return bt_broadcast(g, bt_times(g, flat, 3),
                        BT_DIMS(dim(2), dim(n[2]), bt_shape_of(g, flat).dims[1]));
}

/* three sizes, the dim. Slices are concatenated in another order, with a whole tensor, and along
 * another dim. */
static bt_value splicing(bt_graph *g, const int64_t *n)
{
    const bt_shape shape = BT_DIMS(dim(n[0]), dim(n[1]), dim(n[2]));
    const int along = (int)n[3], across = (along + 1) % 3;
    const bt_parts a = bt_cut(g, operand(g, "a", shape), along, 2);
    const bt_parts b = bt_cut(g, operand(g, "b", shape), along, 1);
    const bt_parts c = bt_cut(g, operand(g, "c", shape), across, 1);
    bt_output(g, "first", bt_times(g, b.first, 2));
    bt_output(g, "across", bt_times(g, bt_concatenate(g, c.rest, c.rest, along), 2));
    bt_output(g, "along",
              bt_times(g,
                       bt_concatenate(g, c.first, bt_slice(g, operand(g, "d", shape), across, 1, 2),
                                      along),
                       2));
    return bt_concatenate(g, bt_concatenate(g, a.rest, a.first, along), b.rest, along);
}

/* rows, width */
static bt_value own_layers(bt_graph *g, const int64_t *n)
{
    const bt_shape row = BT_DIMS({n[1], BT_ROLE_EMBED}), all = BT_DIMS(batch(n[0]), row.dims[0]);
    bt_value x = operand(g, "x", all), wide = bt_cast(g, x, BT_F32);
    bt_value centred = bt_subtract(g, wide, bt_mean(g, wide, -1, true));
    bt_value scale = bt_rsqrt(g, bt_plus(g, bt_mean(g, bt_power(g, centred, 2), -1, true), 0.1));
    bt_value y = bt_multiply(g, bt_multiply(g, centred, scale), bt_coefficients(g, "gain", row, 1));
    y = bt_nonlinearity(g, bt_add(g, y, bt_coefficients(g, "bias", row, 0)), BT_GELU_TANH);
    return bt_cast(g, bt_add(g, y, x), bt_dtype_of(g, x));
}

/* rows, heads, width. A wide row's backward kernel has too many tensors for the registers. */
static bt_value masked_norms(bt_graph *g, const int64_t *n)
{
    const bt_shape row = BT_DIMS(dim(n[1]), dim(n[2]));
    bt_value x = bt_cast(g, operand(g, "x", BT_DIMS(batch(n[0]), dim(n[1]), dim(n[2]))), BT_F32);
    bt_value scale = bt_constant(g, 1);
    for (int i = 0; i < 2; i++) {
        bt_value mask = bt_less(g, ids(g, i ? "keys" : "queries", row, 0, 2), bt_constant(g, 1));
        bt_value squares = bt_select(g, mask, bt_power(g, x, 2), bt_constant(g, 0));
        squares = bt_sum(g, bt_sum(g, squares, 2, true), 1, true);
        squares = bt_plus(g, bt_times(g, squares, 1 / (double)(n[1] * n[2])), 0.1);
        scale = bt_select(g, mask, bt_rsqrt(g, squares), scale);
    }
    bt_value y = bt_multiply(g, bt_multiply(g, x, scale), bt_coefficients(g, "gain", row, 1));
    bt_merge_sums(g);
    return y;
}

/* three sizes */
static bt_value indexing(bt_graph *g, const int64_t *n)
{
    bt_value x = operand(g, "x", BT_DIMS(dim(n[0]), dim(n[1]), dim(n[2])));
    x = bt_take(g, bt_log_softmax(g, x, -1), 1, ids(g, "rows", BT_DIMS(dim(7)), -1, n[1]));
    return bt_pick(g, x, -1, ids(g, "places", BT_DIMS(dim(n[0]), dim(7)), 0, n[2]));
}

/* matrices, m, n, k */
static bt_value matmuls(bt_graph *g, const int64_t *n)
{
    bt_value a = operand(g, "a", BT_DIMS(dim(n[0]), dim(n[1]), dim(n[3])));
    bt_value b = operand(g, "b", BT_DIMS(dim(n[0]), dim(n[3]), dim(n[2])));
    bt_value y = bt_matmul(g, a, b, BT_PLAIN);
    bt_value like_a = bt_add(g, a, bt_matmul(g, y, b, BT_SECOND_TRANSPOSED));
    return bt_matmul(g, like_a, y, BT_FIRST_TRANSPOSED);
}

/* count, activation */
static bt_value activation(bt_graph *g, const int64_t *n)
{
    return bt_nonlinearity(g, operand(g, "x", BT_DIMS(dim(n[0]), dim(2))), (bt_activation)n[1]);
}

/* batch, lines, width */
static bt_value dropout(bt_graph *g, const int64_t *n)
{
    enable_dropout(g, n[0]);
    bt_value x = operand(g, "x", BT_DIMS(batch(n[0]), seq(n[1]), dim(n[2])));
    return bt_add(g, x, bt_dropout(g, "dropout", x, 0.3));
}

static const op_case cases[] = {
    SMALL(arithmetic, 1),
    SMALL(arithmetic, 4099),
    SMALL(functions, 1, 1),
    SMALL(functions, 37, 601),
    SMALL(reductions, 3, 5, 7, 0),
    SMALL(reductions, 2, 700, 37, 1),
    SMALL(reductions, 2, 1, 9001, 2),
    SMALL(own_layers, 19, 37),
    SMALL(own_layers, 70, 768),
    SMALL(own_layers, 5, 5000),
    LARGE(own_layers, 9001, 256),
    SMALL(masked_norms, 3, 2, 5),
    SMALL(masked_norms, 3, 48, 128),
    LARGE(masked_norms, 601, 119, 128),
    SMALL(indexing, 3, 5, 70),
    SMALL(arranging, 5, 4, 67),
    SMALL(splicing, 5, 4, 7, 0),
    SMALL(splicing, 3, 6, 8, 1),
    SMALL(splicing, 3, 4, 67, 2),
    SMALL(matmuls, 3, 5, 7, 9),
    SMALL(matmuls, 2, 136, 72, 264),
    SMALL(activation, 1031, BT_GELU_TANH),
    SMALL(activation, 1024, BT_GELU),
    SMALL(activation, 3, BT_RELU),
    SMALL(activation, 1031, BT_SWIGLU),
    SMALL(dropout, 3, 5, 7),
    SMALL(dropout, 2, 33, 128),
};

const op_case_list tensors_cases = {cases, BT_COUNT(cases)};
