/* Group relative policy optimisation (Shao et al.), with DAPO's mean over all completion tokens.
 * The trainer samples the completions, by the first four fields. */
#include <math.h>

#include "blutrain/objective.h"

static const bt_field fields[] = {
    {"group", BT_FIELD_INTEGER, "8", "The completions that are sampled for each prompt.", 2,
     .most = 1024},
    {"max_tokens", BT_FIELD_INTEGER, "256", "The most tokens in a completion, with its EOS.", 1,
     .most = 1 << 24},
    {"temperature", BT_FIELD_REAL, "1", "Divides the logits, in sampling and in the loss.", 0.01,
     .most = 100},
    {"streams", BT_FIELD_INTEGER, "64",
     "The completions that a rank samples at once, each with a KV cache for data.sequence.", 1,
     1024, .flags = BT_FIELD_FREE},
    {"beta", BT_FIELD_REAL, "0", "The weight of the KL divergence from the reference.",
     .most = INFINITY},
    {"clip", BT_FIELD_REAL, "0.2", "How far from 1 the probability ratio still counts.", .most = 1},
    {0},
};

/* Truncated importance sampling corrects for the sampler's other rounding, up to this factor. */
static const double most_weight = 2;

static bt_value clamp(bt_graph *g, bt_value x, double least, double most)
{
    return bt_minimum(g, bt_maximum(g, x, bt_constant(g, least)), bt_constant(g, most));
}

static bt_value loss(bt_graph *g, const bt_model *model, const bt_config *options)
{
    const double temperature = bt_config_real(options, "temperature");
    const double beta = bt_config_real(options, "beta"), clip = bt_config_real(options, "clip");
    bt_value policy = bt_label_log_probs(g, bt_forward(g, model), temperature);
    /* A batch gives one update, so the old policy is the present one. */
    bt_value old = bt_detach(g, policy), ratio = bt_exp(g, bt_subtract(g, policy, old));
    bt_value advantages = bt_batch_input(g, "advantages");
    bt_value surrogate =
        bt_minimum(g, bt_multiply(g, ratio, advantages),
                   bt_multiply(g, clamp(g, ratio, 1 - clip, 1 + clip), advantages));
    bt_value gap = bt_subtract(g, old, bt_batch_input(g, "sampler_log_probs"));
    bt_metric(g, "logprob_gap", bt_abs(g, gap));
    bt_value weight = bt_minimum(g, bt_exp(g, gap), bt_constant(g, most_weight));
    bt_value each = bt_times(g, bt_multiply(g, surrogate, weight), -1);
    if (beta == 0)
        return bt_batch_mean(g, each);

    bt_value reference = bt_label_log_probs(g, bt_forward_frozen(g, model), temperature);
    bt_value log_ratio = bt_subtract(g, reference, policy);
    bt_value k3 = bt_plus(g, bt_subtract(g, bt_exp(g, log_ratio), log_ratio), -1);
    bt_metric(g, "kl", k3);
    return bt_batch_mean(g, bt_add(g, each, bt_times(g, k3, beta)));
}

const bt_objective bt_objective_grpo = {
    sizeof(bt_objective), "grpo", loss, fields, BT_READS_PROMPTS, .frozen_model = "reference"};
