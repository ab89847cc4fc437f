/* An optimizer: Lion (Chen and others, arXiv:2302.06675). It works on flat shards, so that ZeRO,
 * checkpoints and every layout follow from these lines.
 *
 *     cc -shared -fPIC lion.c $(pkg-config --cflags --libs blutrain) -o lion.so
 *     model: {preset: gpt2-tiny, library: lion.so}
 *     optimizer: {name: lion, lr: 1e-4, beta2: 0.99} */
#include <blutrain/blutrain.h>

static const bt_field fields[] = {
    {"beta1", BT_FIELD_REAL, "0.9", "The momentum's share of the update.", .most = 1},
    {"beta2", BT_FIELD_REAL, "0.99", "The momentum's decay rate.", .most = 1},
    {0},
};

static bt_value blend(bt_graph *g, bt_value momentum, bt_value gradient, double beta)
{
    return bt_add(g, bt_times(g, momentum, beta), bt_times(g, gradient, 1 - beta));
}

static void update(bt_graph *g, bt_update *u, const bt_config *options)
{
    bt_value direction =
        bt_sign(g, blend(g, u->state[0], u->gradient, bt_config_real(options, "beta1")));
    bt_metric(g, "sign_agreement", bt_multiply(g, direction, bt_sign(g, u->gradient)));
    u->weights = bt_step_along(g, u->weights, direction, u->lr, u->weight_decay);
    u->state[0] = blend(g, u->state[0], u->gradient, bt_config_real(options, "beta2"));
}

const bt_optimizer bt_optimizer_lion = {sizeof(bt_optimizer), "lion", update, .state = {"exp_avg"},
                                        .fields = fields};
