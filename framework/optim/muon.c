/* Muon, by Jordan and others (2024). */
#include "blutrain/math.h"
#include "blutrain/optim.h"

static void update(bt_graph *g, bt_update *u, const bt_config *options)
{
    double momentum = bt_config_real(options, "momentum");
    u->state[0] = bt_add(g, bt_times(g, u->state[0], momentum), u->gradient);
    bt_value nesterov = bt_add(g, bt_times(g, u->state[0], momentum), u->gradient);
    bt_value direction = bt_orthogonalise(g, u->gather_matrix(g, u, nesterov), u->contracted);
    u->weights =
        bt_step_along(g, u->weights, u->shard_matrix(g, u, direction), u->lr, u->weight_decay);
}

const bt_optimizer bt_optimizer_muon = {
    sizeof(bt_optimizer), "muon", update, .state = {"momentum"}, .of_matrices = true,
};
