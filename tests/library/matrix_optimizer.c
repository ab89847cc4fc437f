/* An optimizer that uses whole matrices in every way that the trainer has to tell apart. */
#include <blutrain/blutrain.h>

static bt_value mean_square(bt_graph *g, bt_value matrix)
{
    const bt_shape shape = bt_shape_of(g, matrix);
    bt_value squares = bt_power(g, bt_cast(g, matrix, BT_F32), 2);
    return bt_mean(g, squares, shape.rank - 1, true);
}

static bt_value normalise_rows(bt_graph *g, bt_value matrix)
{
    return bt_divide(g, matrix, bt_sqrt(g, bt_plus(g, mean_square(g, matrix), 1e-8)));
}

static void update(bt_graph *g, bt_update *u, const bt_config *options)
{
    (void)options;
    /* Two gathers and two results, which an owner can compute. */
    bt_value gradient = u->gather_matrix(g, u, u->gradient);
    bt_value momentum = u->gather_matrix(g, u, u->state[0]);
    momentum = bt_add(g, bt_times(g, momentum, 0.9), normalise_rows(g, gradient));
    u->state[0] = u->shard_matrix(g, u, momentum);
    bt_value direction = u->shard_matrix(g, u, bt_multiply(g, normalise_rows(g, momentum), u->lr));
    bt_metric(g, "step_size", bt_abs(g, direction));

    /* A second stage, which depends on the first. */
    bt_value moved = u->gather_matrix(g, u, bt_subtract(g, u->weights, direction));
    bt_value pull = u->shard_matrix(g, u, normalise_rows(g, moved));

    /* A call that only some matrices make. */
    if (u->weight_decay > 0)
        pull = bt_add(g, pull, u->shard_matrix(g, u, normalise_rows(g, gradient)));
    u->state[1] = u->weights;
    u->weights = bt_step_along(g, bt_subtract(g, u->weights, direction), pull, u->lr, 0);
}

const bt_optimizer bt_optimizer_rows = {sizeof(bt_optimizer), "rows", update,
                                        .state = {"momentum", "previous"}, .of_matrices = true};
