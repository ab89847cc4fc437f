/* SGD with momentum. Weight decay is decoupled, as in AdamW. */
#include "blutrain/math.h"
#include "blutrain/optim.h"

static void update(bt_graph *g, bt_update *u, const bt_config *options)
{
    double momentum = bt_config_real(options, "momentum");
    u->state[0] = bt_add(g, bt_times(g, u->state[0], momentum), u->gradient);
    u->weights = bt_step_along(g, u->weights, u->state[0], u->lr, u->weight_decay);
}

const bt_optimizer bt_optimizer_sgd = {sizeof(bt_optimizer), "sgd", update, .state = {"momentum"}};
