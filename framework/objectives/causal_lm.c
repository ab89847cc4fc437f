/* Next-token cross-entropy, for pretraining and SFT, with PaLM's optional z-loss. */
#include <math.h>

#include "blutrain/objective.h"

static const bt_field fields[] = {
    {"z_loss", BT_FIELD_REAL, "0",
     "The weight of the logits' squared logsumexp in the training loss; PaLM uses 1e-4.",
     .most = INFINITY},
    {0},
};

static bt_value loss(bt_graph *g, const bt_model *model, const bt_config *options)
{
    bt_prediction p = bt_forward(g, model);
    bt_value labels = bt_batch_input(g, "labels");
    double z_weight = bt_config_real(options, "z_loss");
    /* The validation loss stays plain cross-entropy, so that runs can be compared by it. */
    if (z_weight == 0 || !bt_is_training(g))
        return bt_head_loss(g, p.hidden, p.head, labels, bt_loss_scale(g));

    bt_token_scores scores = bt_log_probs(g, p.hidden, p.head, labels);
    bt_value z_loss = bt_times(g, bt_power(g, scores.logsumexp, 2), z_weight);
    bt_metric(g, "z_loss", z_loss);
    return bt_batch_mean(g, bt_subtract(g, z_loss, scores.log_probs));
}

const bt_objective bt_objective_causal_lm = {sizeof(bt_objective), "causal_lm", loss,
                                             .fields = fields};
