/* An objective: cross-entropy with label smoothing, which reports the plain loss as a metric.
 *
 *     cc -shared -fPIC label_smoothing.c $(pkg-config --cflags --libs blutrain) -o smoothing.so
 *     model: {preset: gpt2-tiny, library: smoothing.so}
 *     objective: {name: smoothed, smoothing: 0.1} */
#include <blutrain/blutrain.h>

static const bt_field fields[] = {
    {"smoothing", BT_FIELD_REAL, "0.1", "The share of a label that all tokens get.", .most = 1},
    {0},
};

static bt_value loss(bt_graph *g, const bt_model *model, const bt_config *options)
{
    const double smoothing = bt_config_real(options, "smoothing");
    bt_prediction p = bt_forward(g, model);
    bt_token_scores scores = bt_log_probs(g, p.hidden, p.head, bt_batch_input(g, "labels"));
    bt_value nll = bt_times(g, scores.log_probs, -1);
    bt_metric(g, "nll", nll);

    /* The logits are linear in the head, so their mean is the logit of its mean row. */
    bt_value mean_row = bt_mean(g, p.head, 0, false);
    bt_value mean_logit = bt_sum(g, bt_multiply(g, p.hidden, mean_row), -1, false);
    bt_value uniform = bt_subtract(g, scores.logsumexp, mean_logit);
    return bt_batch_mean(
        g, bt_add(g, bt_times(g, nll, 1 - smoothing), bt_times(g, uniform, smoothing)));
}

const bt_objective bt_objective_smoothed = {sizeof(bt_objective), "smoothed", loss,
                                            .fields = fields};
