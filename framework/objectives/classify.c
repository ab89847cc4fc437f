/* Class-weighted cross-entropy on the rows of a table. */
#include "blutrain/objective.h"
#include "blutrain/signals.h"

static bt_value loss(bt_graph *g, const bt_model *model, const bt_config *options)
{
    (void)options;
    bt_value logits = bt_forward(g, model).hidden, labels = bt_batch_input(g, "labels");
    labels = bt_reshape(g, labels, BT_DIMS(bt_shape_of(g, labels).dims[0]));
    bt_value losses = bt_cross_entropy(g, logits, labels, bt_batch_input(g, "class_weights"));
    return bt_multiply(g, bt_sum_all(g, losses), bt_loss_scale(g));
}

const bt_objective bt_objective_classify = {sizeof(bt_objective), "classify", loss,
                                            .reads = BT_READS_TABLE};
