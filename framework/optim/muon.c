/* Muon, by Jordan and others (2024), with the scale of Liu and others (arXiv:2502.16982). */
#include <math.h>

#include "blutrain/math.h"
#include "blutrain/optim.h"

enum { ITERATIONS = 5 };

/* Of the odd polynomial that the Newton-Schulz iteration applies to each singular value. */
static const double linear = 3.4445, cubic = -4.7750, quintic = 2.0315;

static bt_shape as_matrices(bt_shape shape, int contracted)
{
    bt_shape stack = BT_DIMS({1, BT_ROLE_NONE}, {1, BT_ROLE_NONE}, {1, BT_ROLE_NONE});
    for (int dim = 0; dim < shape.rank; dim++) {
        int place = shape.dims[dim].role == BT_ROLE_EXPERT ? 0
                    : dim < shape.rank - contracted        ? 1
                                                           : 2;
        stack.dims[place].size *= shape.dims[dim].size;
    }
    return stack;
}

/* It squares x along its longer side, which gives the smaller Gram matrix. */
static bt_value iterate(bt_graph *g, bt_value x, bool tall)
{
    bt_value square = bt_matmul(g, x, x, tall ? BT_FIRST_TRANSPOSED : BT_SECOND_TRANSPOSED);
    bt_value lower = bt_times(g, square, cubic);
    bt_value scaled = bt_times(g, square, quintic);
    bt_value factor = bt_add(g, lower, bt_matmul(g, scaled, square, BT_SECOND_TRANSPOSED));
    bt_value kept = bt_times(g, x, linear);
    return bt_add(g, kept,
                  tall ? bt_matmul(g, x, factor, BT_SECOND_TRANSPOSED)
                       : bt_matmul(g, factor, x, BT_PLAIN));
}

bt_value bt_orthogonalise(bt_graph *g, bt_value matrix, int contracted)
{
    const bt_shape shape = bt_shape_of(g, matrix), stack = as_matrices(shape, contracted);
    const int64_t rows = stack.dims[1].size, columns = stack.dims[2].size;
    bt_value x = bt_reshape(g, matrix, stack);
    bt_value squares =
        bt_sum(g, bt_sum(g, bt_power(g, bt_cast(g, x, BT_F32), 2), 2, true), 1, true);
    x = bt_cast(g, bt_divide(g, x, bt_plus(g, bt_sqrt(g, squares), 1e-20)), bt_dtype_of(g, matrix));
    for (int i = 0; i < ITERATIONS; i++)
        x = iterate(g, x, rows > columns);
    return bt_reshape(g, bt_times(g, x, 0.2 * sqrt((double)(rows > columns ? rows : columns))),
                      shape);
}

static void update(bt_graph *g, bt_update *u, const bt_config *options)
{
    double momentum = bt_config_real(options, "momentum");
    u->state[0] = bt_add(g, bt_times(g, u->state[0], momentum), u->gradient);
    bt_value nesterov = bt_add(g, bt_times(g, u->state[0], momentum), u->gradient);
    bt_value direction = bt_orthogonalise(g, u->gather_matrix(g, u, nesterov), u->contracted);
    u->weights =
        bt_step_along(g, u->weights, u->shard_matrix(g, u, direction), u->lr, u->weight_decay);
}

const bt_optimizer bt_optimizer_muon = {
    sizeof(bt_optimizer), "muon", update, .state = {"momentum"}, .of_matrices = true,
};
