/* An optimizer whose update is a script in its options, so that a test can read and replace the
 * weights and the state in any order. */
#include <blutrain/blutrain.h>
#include <string.h>

static const bt_field fields[] = {
    {"script", BT_FIELD_ANY, "[]",
     .help = "Statements: an operation, its target, and two operands."},
    {0},
};

/* Weights, two states, AdamW's second moment, the gradient, and a temporary. */
static const char names[] = "wabvgt";

static bt_value *variable(bt_value *values, char name)
{
    return &values[strchr(names, name) - names];
}

static void update(bt_graph *g, bt_update *u, const bt_config *options)
{
    bt_value values[] = {u->weights,  u->state[0], u->state[1],
                         u->state[2], u->gradient, u->gradient};
    const bt_value unclipped = u->unclipped_gradient;
    for (int i = 0; bt_config_has(options, "script.%d", i); i++) {
        const char *statement = bt_config_word(options, "script.%d", i);
        bt_value *target = variable(values, statement[1]), *square = variable(values, 'v');
        bt_value *x = variable(values, statement[2]), *y = variable(values, statement[3]);
        if (statement[0] == '=') {
            *target = *x;
        } else if (statement[0] == '+') {
            *target = bt_add(g, bt_times(g, *x, 0.75), bt_times(g, *y, 0.5));
        } else {
            const bt_adamw_state after =
                bt_adamw(g, (bt_adamw_state){*x, unclipped, *y, .square = *square}, u->adamw_rates,
                         u->clip_factor, (bt_adamw_settings){0.9, 0.95, 0.1, .decay = 0.1});
            *y = after.mean;
            *square = after.square;
            *target = after.master;
            if (statement[0] == 'Z')
                u->unclipped_gradient = after.gradient;
        }
    }
    u->weights = values[0];
    memcpy(u->state, values + 1, 4 * sizeof *values);
}

const bt_optimizer bt_optimizer_scripted = {sizeof(bt_optimizer), "scripted", update,
                                            .state = {"a", "b", "v", "g"}, .fields = fields};
