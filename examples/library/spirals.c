/* Tells two spirals apart in eager mode.
 *     cc spirals.c $(pkg-config --cflags --libs blutrain) -o spirals && ./spirals cpu */
#include <blutrain/blutrain.h>
#include <math.h>
#include <stdio.h>

enum { POINTS = 256, STEPS = 400 };

static const bt_dim batch = {POINTS, BT_ROLE_BATCH}, pair = {2, BT_ROLE_NONE};

static bt_value network(bt_graph *g, bt_value x)
{
    const bt_dim hidden = {64, BT_ROLE_NONE};
    x = bt_tanh(g, bt_linear(g, "first", x, BT_DIMS(hidden), (bt_linear_options){2, true}));
    x = bt_activated_linear(g, "second", x, hidden, BT_GELU, (bt_linear_options){0.1, true});
    return bt_linear(g, "logits", x, BT_DIMS(pair), (bt_linear_options){0.1, true});
}

int main(int argc, char **argv)
{
    float points[POINTS][2], loss = NAN;
    int32_t labels[POINTS];
    for (int i = 0; i < POINTS; i++) {
        labels[i] = i % 2;
        double radius = 0.2 + (double)i / POINTS, angle = 8 * radius + 3.14159 * labels[i];
        points[i][0] = (float)(radius * cos(angle));
        points[i][1] = (float)(radius * sin(angle));
    }

    bt_graph *g;
    bt_error err = {0};
    bt_status status = bt_eager_open(argc > 1 ? argv[1] : "cpu", 1, &g, &err);
    for (int step = 1; step <= STEPS && status == BT_OK; step++) {
        bt_value logits = network(g, bt_data(g, BT_F32, BT_DIMS(batch, pair), points));
        bt_value classes = bt_data(g, BT_I32, BT_DIMS(batch), labels);
        bt_value mean = bt_mean_cross_entropy(g, logits, classes);
        bt_backward(g, mean);
        bt_assign_adamw(g, 0.01, (bt_adamw_settings){.beta1 = 0.9, .beta2 = 0.99, .epsilon = 1e-8});
        if (step % 100 == 1 || step == STEPS) {
            bt_read(g, mean, &loss, sizeof loss, &err);
            printf("step %d loss %.4f\n", step, loss);
        }
        status = bt_eager_reset(g, &err);
    }
    if (status != BT_OK)
        fprintf(stderr, "%s\n", err.message);
    bt_eager_close(g);
    return status != BT_OK;
}
