/* Direct preference optimisation (Rafailov et al.), with the sigmoid loss. */
#include <math.h>

#include "blutrain/objective.h"

static const bt_field fields[] = {
    {"beta", BT_FIELD_REAL, "0.1",
     "The weight of the log-probability ratios in the implicit reward.", .most = INFINITY},
    {0},
};

/* log(1 + exp(x)), shifted so that no exponent is positive. */
static bt_value softplus(bt_graph *g, bt_value x)
{
    bt_value shift = bt_detach(g, bt_maximum(g, x, bt_constant(g, 0)));
    bt_value sum =
        bt_add(g, bt_exp(g, bt_times(g, shift, -1)), bt_exp(g, bt_subtract(g, x, shift)));
    return bt_add(g, shift, bt_log_e(g, sum));
}

static bt_value loss(bt_graph *g, const bt_model *model, const bt_config *options)
{
    bt_value policy = bt_label_log_probs(g, bt_forward(g, model), 1);
    bt_value reference = bt_label_log_probs(g, bt_forward_frozen(g, model), 1);
    bt_value signed_ratios =
        bt_multiply(g, bt_subtract(g, policy, reference), bt_batch_input(g, "sides"));
    bt_value margin =
        bt_times(g, bt_sum(g, signed_ratios, 1, false), bt_config_real(options, "beta"));
    bt_metric(g, "reward_margin", margin);
    bt_metric(g, "reward_accuracy", bt_less(g, bt_constant(g, 0), margin));
    return bt_batch_mean(g, softplus(g, bt_times(g, margin, -1)));
}

const bt_objective bt_objective_dpo = {
    sizeof(bt_objective),       "dpo", loss, fields, BT_READS_PAIRS, BT_PER_SAMPLE,
    .frozen_model = "reference"};
