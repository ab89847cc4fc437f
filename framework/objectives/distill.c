/* Knowledge distillation (Hinton et al.) from a frozen teacher, on the data's own tokens. */
#include "blutrain/objective.h"

static const bt_field fields[] = {
    {"temperature", BT_FIELD_REAL, "1", "Divides both models' logits.", 0.01, .most = 100},
    {"alpha", BT_FIELD_REAL, "1",
     "The weight of the KL divergence times temperature^2. Cross-entropy has the rest.", .most = 1},
    {0},
};

static bt_value loss(bt_graph *g, const bt_model *model, const bt_config *options)
{
    const double temperature = bt_config_real(options, "temperature");
    const double alpha = bt_config_real(options, "alpha");
    bt_prediction student = bt_forward(g, model), teacher = bt_forward_frozen(g, model);
    bt_value kl = bt_kl_divergence(g, teacher, student, temperature);
    bt_metric(g, "kl", kl);
    bt_value each = bt_times(g, kl, alpha * temperature * temperature);
    if (alpha == 1)
        return bt_batch_mean(g, each);
    bt_value cross_entropy = bt_times(g, bt_label_log_probs(g, student, 1), -1);
    bt_metric(g, "cross_entropy", cross_entropy);
    return bt_batch_mean(g, bt_add(g, each, bt_times(g, cross_entropy, 1 - alpha)));
}

const bt_objective bt_objective_distill = {sizeof(bt_objective), "distill", loss, fields,
                                           .frozen_model = "teacher"};
