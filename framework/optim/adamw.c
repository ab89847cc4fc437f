/* AdamW, as one fused kernel that also clips, may zero the gradient, and writes the compute copy.
 */
#include "blutrain/optim.h"

enum { EXP_AVG, EXP_AVG_SQ };

static void update(bt_graph *g, bt_update *u, const bt_config *options)
{
    const bt_adamw_settings settings = {
        bt_config_real(options, "betas.0"),
        bt_config_real(options, "betas.1"),
        bt_config_real(options, "eps"),
        u->weight_decay,
        u->rounding_key,
    };
    bt_adamw_state state = {u->weights,           u->unclipped_gradient, u->state[EXP_AVG],
                            u->state[EXP_AVG_SQ], u->compute_copy,       u->step};
    state = bt_adamw(g, state, u->adamw_rates, u->clip_factor, settings);
    u->weights = state.master;
    u->unclipped_gradient = state.gradient;
    u->state[EXP_AVG] = state.mean;
    u->state[EXP_AVG_SQ] = state.square;
    u->compute_copy = state.working;
}

const bt_optimizer bt_optimizer_adamw = {
    sizeof(bt_optimizer),
    "adamw",
    update,
    .state = {[EXP_AVG] = "mean", [EXP_AVG_SQ] = "square"}, /* as checkpoints name them */
    .bf16_state = true,
};
