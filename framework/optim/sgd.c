/* SGD with momentum. Weight decay is decoupled, as in AdamW. */
#include "blutrain/math.h"
#include "blutrain/optim.h"

bt_value bt_step_along(bt_graph *g, bt_value weights, bt_value direction, bt_value lr, double decay)
{
    bt_value decayed = bt_multiply(g, weights, bt_plus(g, bt_times(g, lr, -decay), 1));
    return bt_subtract(g, decayed, bt_multiply(g, direction, lr));
}

static void update(bt_graph *g, bt_update *u, const bt_config *options)
{
    double momentum = bt_config_real(options, "momentum");
    u->state[0] = bt_add(g, bt_times(g, u->state[0], momentum), u->gradient);
    u->weights = bt_step_along(g, u->weights, u->state[0], u->lr, u->weight_decay);
}

const bt_optimizer bt_optimizer_sgd = {sizeof(bt_optimizer), "sgd", update, .state = {"momentum"}};
