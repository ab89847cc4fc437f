/* Convolution and pooling of images, against their definitions written as plain loops. */
#include <math.h>

#include "blutrain/signals.h"
#include "tests/ops/harness.h"

enum { IMAGES = 2, ROWS = 9, COLUMNS = 7, CHANNELS = 3, DOWN = 3, ACROSS = 2 };
enum { PLACES_DOWN = 4, PLACES_ACROSS = 8 };
typedef enum { CONVOLUTION, MAXIMUM, AVERAGE } kind;

static bt_value build(bt_graph *g, const int64_t *n)
{
    const bt_window window = {{{DOWN, 2, 1, 2}, {ACROSS, .padding = 1}}};
    const bt_dim channels = {CHANNELS, BT_ROLE_NONE};
    bt_value x = bt_weight(
        g, "x",
        BT_DIMS({IMAGES, BT_ROLE_BATCH}, {ROWS, BT_ROLE_NONE}, {COLUMNS, BT_ROLE_NONE}, channels),
        1);
    if (n[0] == CONVOLUTION)
        return bt_convolution_layer(g, "layer", x, channels, window);
    return (n[0] == MAXIMUM ? bt_max_pool : bt_average_pool)(g, x, window);
}

static double by_definition(const trial *t, kind wanted, int image, int row, int column, int output)
{
    double(*x)[ROWS][COLUMNS][CHANNELS] = (void *)trial_io(t, "x", BT_IO_WEIGHT)->before;
    const io_values *weight = trial_io(t, "layer.weight", BT_IO_WEIGHT);
    double product = 0, sum = 0, count = 0, largest = -INFINITY;
    for (int tap = 0; tap < DOWN * ACROSS; tap++) {
        int r = 2 * row - 1 + 2 * (tap / ACROSS), c = column - 1 + tap % ACROSS;
        if (r < 0 || r >= ROWS || c < 0 || c >= COLUMNS)
            continue;
        for (int input = 0; weight && input < CHANNELS; input++)
            product += x[image][r][c][input] *
                       weight->before[(output * DOWN * ACROSS + tap) * CHANNELS + input];
        largest = fmax(largest, x[image][r][c][output]);
        sum += x[image][r][c][output];
        count++;
    }
    if (wanted == CONVOLUTION)
        return product + trial_io(t, "layer.bias", BT_IO_COEFFICIENTS)->before[output];
    return wanted == MAXIMUM ? largest : sum / count;
}

static void each_matches_its_definition(void **state)
{
    (void)state;
    bt_device *device = open_device(BT_TARGET_CPU, 1);
    for (kind wanted = CONVOLUTION; wanted <= AVERAGE; wanted++) {
        const op_case c = {"window", build, .n = {wanted}};
        trial t = trial_create(&c, device, BT_PRECISION_FP32, (bt_compile_options){.name = "case"});
        trial_run(&t);
        const io_values *y = trial_io(&t, "y", BT_IO_DATA);
        assert_int_equal(y->count, IMAGES * PLACES_DOWN * PLACES_ACROSS * CHANNELS);
        for (int i = 0; i < (int)y->count; i++) {
            int line = i / CHANNELS / PLACES_ACROSS;
            double expected = by_definition(&t, wanted, line / PLACES_DOWN, line % PLACES_DOWN,
                                            i / CHANNELS % PLACES_ACROSS, i % CHANNELS);
            assert_float_equal(y->after[i], expected, 1e-5);
        }
        trial_destroy(&t);
    }
    bt_device_close(device);
}

static void misuse_fails_the_graph_by_name(void **state)
{
    (void)state;
    const bt_dim four = {4, BT_ROLE_NONE};
    const bt_slide slides[] = {
        {.size = 0}, {.size = 5}, {2, .stride = -1}, {2, .padding = 2}, {1, .dilation = 1 << 20}};
    for (size_t i = 0; i <= BT_COUNT(slides); i++) {
        bt_graph *g;
        assert_int_equal(bt_graph_create(BT_PRECISION_FP32, &g, &(bt_error){0}), BT_OK);
        bt_value x =
            bt_weight(g, "x", i < BT_COUNT(slides) ? BT_DIMS(four, four, four) : BT_DIMS(four), 1);
        assert_int_equal(bt_max_pool(g, x, (bt_window){{slides[i % BT_COUNT(slides)]}}), BT_NONE);
        assert_non_null(strstr(g->error.message, "bt_max_pool"));
        assert_int_equal(
            bt_lstm_layer(g, "lstm", bt_batch_norm_layer(g, "norm", BT_NONE, 0), 4, true), BT_NONE);
        bt_graph_destroy(g);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(each_matches_its_definition),
        cmocka_unit_test(misuse_fails_the_graph_by_name),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
