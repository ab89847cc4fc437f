/* Auxiliary losses, which layers add to the objective's. */
#include "blutrain/objective.h"
#include "ops/primitive.h"

/* Weighting the term by each unmasked label makes it a partial sum however the tokens are sharded,
 * and leaves out the rows that only pad a batch. */
static bt_value mean_over_labels(bt_graph *g, bt_value per_sample)
{
    const bt_dim samples = bt_shape_of(g, per_sample).dims[0];
    bt_value masked = bt_map(g, BT_FUNCTION_LESS, g->labels, BT_NONE, BT_NONE, 0);
    bt_value unmasked = bt_map(g, BT_FUNCTION_EQUAL, masked, BT_NONE, BT_NONE, 0);
    bt_value weights = bt_multiply(g, unmasked, g->loss_scale);
    bt_value column = bt_reshape(g, per_sample, BT_DIMS(samples, {1, BT_ROLE_NONE}));
    return bt_sum_all(g, bt_multiply(g, weights, column));
}

void bt_add_to_loss(bt_graph *g, bt_value per_sample)
{
    if (!g->loss)
        return;
    bt_shape samples = BT_DIMS(bt_shape_of(g, g->labels).dims[0]);
    if (!bt_shape_equal(&samples, &bt_type_of(g, per_sample)->shape)) {
        bt_graph_fail(g, "bt_add_to_loss takes one number for each sample, not %s",
                      bt_type_text(bt_type_of(g, per_sample)).text);
        return;
    }
    bt_aux_loss aux = {.term = g->scales_per_sample ? bt_batch_mean(g, per_sample)
                                                    : mean_over_labels(g, per_sample)};
    aux.seed = bt_constant(g, 1);
    bt_accumulate(g, g->loss, aux.term);
    if (!BT_PUSH(g->aux_losses, aux))
        bt_graph_fail_allocation(g);
}
