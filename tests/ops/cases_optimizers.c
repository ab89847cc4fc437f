/* The cases of the optimizers. */
#include "blutrain/optim.h"
#include "ops/newton_schulz.h"
#include "ops/split_master.h"
#include "tests/ops/case_builders.h"

/* count, the dtype of the moments */
static bt_value update(bt_graph *g, const int64_t *n)
{
    bt_type vector = {BT_F32, BT_DIMS(dim(n[0]))};
    bt_adamw_state before = {.master = data(g, "master", vector, 0, 1)};
    before.gradient = data(g, "gradient", vector, 0, 1);
    bt_type moments = {n[1] == BT_BF16 ? bt_precision_dtype(g->precision) : BT_F32, vector.shape};
    before.mean = data(g, "mean", moments, 0, 1);
    before.square = data(g, "square", moments, 1, 0.1);
    before.step = data(g, "step", (bt_type){BT_I64, BT_SCALAR}, 1, 1000);
    before.working = data(g, "compute_copy", (bt_type){BT_BF16, vector.shape}, 0, 1);
    bt_value rates = data(g, "rates", (bt_type){BT_F32, BT_DIMS(dim(BT_ADAMW_RATES))}, 0.5, 0.05);

    bt_clipping clipping = bt_clip_factor(g, bt_total_of_squares(g, &before.gradient, 1), 0.5);
    bt_adamw_state after =
        bt_adamw(g, before, rates, clipping.factor, (bt_adamw_settings){0.9, 0.95, 1e-8, 0.1, 7});
    bt_output(g, "cleared", bt_clear(g, rates));
    bt_output(g, "norm", clipping.norm);
    bt_overwrite(g, before.master, after.master);
    bt_overwrite(g, before.gradient, after.gradient);
    bt_overwrite(g, before.mean, after.mean);
    bt_overwrite(g, before.square, after.square);
    bt_overwrite(g, before.working, after.working);
    return BT_NONE;
}

/* blocks, the dtype of the moments */
static bt_value split_update(bt_graph *g, const int64_t *n)
{
    const bt_type vector = {BT_F32, BT_DIMS(dim(n[0] * BT_REMAINDER_BLOCK))};
    const bt_type moments = {n[1] == BT_BF16 ? bt_precision_dtype(g->precision) : BT_F32,
                             vector.shape};
    bt_adamw_state before = {.gradient = data(g, "gradient", vector, 0, 1)};
    before.mean = data(g, "mean", moments, 0, 1);
    before.square = data(g, "square", moments, 1, 0.1);
    before.step = data(g, "step", (bt_type){BT_I64, BT_SCALAR}, 1, 1000);
    bt_value rates = data(g, "rates", (bt_type){BT_F32, BT_DIMS(dim(BT_ADAMW_RATES))}, 0.5, 0.05);
    const bt_split_weights split = bt_split_master(g, data(g, "master", vector, 0, 1));
    before.master = bt_join_master(g, split);
    const bt_adamw_state after = bt_adamw(g, before, rates, bt_constant(g, 0.5),
                                          (bt_adamw_settings){0.9, 0.95, 1e-8, 0.1, 7});
    bt_value stepped = bt_join_master(g, bt_split_updated_master(g, 0, split, after.master));
    bt_value direction = data(g, "direction", (bt_type){BT_BF16, vector.shape}, 0, 1);
    bt_output(g, "stepped", bt_step_along(g, stepped, direction, bt_slice(g, rates, 0, 0, 1), 0.1));
    bt_overwrite(g, before.gradient, after.gradient);
    bt_overwrite(g, before.mean, after.mean);
    bt_overwrite(g, before.square, after.square);
    return BT_NONE;
}

/* members, matrices in each, rows, columns */
static bt_value orthogonalise(bt_graph *g, const int64_t *n)
{
    const bt_type type = {bt_precision_dtype(g->precision),
                          BT_DIMS({n[1], BT_ROLE_EXPERT}, dim(n[2]), dim(n[3]))};
    size_t starts[BT_NEWTON_SCHULZ_BATCH];
    g->is_update = true;
    for (int i = 0; i < n[0]; i++) {
        starts[i] = g->nodes.count;
        bt_value x = data(g, bt_name_format(g, "x%d", i).text, type, 0, 1);
        x = bt_orthogonalise(g, bt_times(g, x, 1 << i), 1);
        bt_output(g, bt_name_format(g, "y%d", i).text, x);
    }
    bt_batch_newton_schulz(g, starts, (int)n[0]);
    return BT_NONE;
}

static const op_case cases[] = {
    FORWARD(update, 1),
    FORWARD(update, 70001),
    FORWARD(update, 4099, BT_BF16),
    FORWARD(orthogonalise, 2, 1, 256, 648),
    FORWARD(orthogonalise, 1, 2, 776, 264),
    LARGE(orthogonalise, 3, 8, 512, 576),
    FORWARD(split_update, 1),
    FORWARD(split_update, 41, BT_BF16),
};

const op_case_list optimizers_cases = {cases, BT_COUNT(cases)};
