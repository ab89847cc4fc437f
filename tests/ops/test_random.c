/* Seeded random graphs give the same values and gradients eager, planned and compiled. The argument
 * "cuda" runs them on a GPU, and "ptx" only generates the kernels for that. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "blutrain/blutrain.h"
#include "runtime/kernel_cache.h"
#include "tests/ops/harness.h"

enum { GRAPHS = 24, STEPS = 14, LEAVES = 6 };

static const bt_compile_options planned = {.name = "random"};
static const bt_compile_options compiled = {.name = "random", .fuse = true, .generate = true};
static const char *device_name = "cpu";
static bt_device *device;
static size_t generated_kernels;

/* While the graph is eager: the trial whose numbers its leaves take. */
static const trial *copied;

typedef struct {
    bt_graph *g;
    uint64_t seed, draws;
    bt_shape shape;
    bt_value values[LEAVES + STEPS];
    int count;
} drawing;

static int draw(drawing *d, int choices)
{
    return (int)(bt_random_key(d->seed, d->draws++) % (uint64_t)choices);
}

static bt_value from_trial(bt_graph *g, const char *name, bt_graph_io_kind kind, bt_shape shape)
{
    const io_values *values = trial_io(copied, name, kind);
    float *numbers = malloc(values->count * sizeof *numbers);
    for (size_t i = 0; i < values->count; i++)
        numbers[i] = (float)values->before[i];
    bt_value value = kind == BT_IO_DATA ? bt_data(g, BT_F32, shape, numbers)
                                        : bt_variable(g, name, shape, numbers);
    free(numbers);
    return value;
}

static bt_value leaf(bt_graph *g, const char *name, bt_shape shape)
{
    return copied ? from_trial(g, name, BT_IO_WEIGHT, shape) : bt_weight(g, name, shape, 1);
}

/* Mostly the newest, so that chains grow long. */
static bt_value any_value(drawing *d)
{
    return d->values[draw(d, 2) ? d->count - 1 : draw(d, d->count)];
}

static bt_value one_operand(drawing *d, bt_value x)
{
    static bt_value (*const bounded[])(bt_graph *, bt_value) = {bt_tanh, bt_sigmoid, bt_erf, bt_sin,
                                                                bt_cos};
    static bt_value (*const of_positives[])(bt_graph *, bt_value) = {bt_log_e, bt_sqrt, bt_rsqrt};
    bt_graph *g = d->g;
    switch (draw(d, 5)) {
    case 0:
        return bounded[draw(d, BT_COUNT(bounded))](g, x);
    case 1:
        return of_positives[draw(d, BT_COUNT(of_positives))](g, bt_plus(g, bt_power(g, x, 2), 1));
    case 2:
        return bt_nonlinearity(g, x, draw(d, 2) ? BT_GELU : BT_GELU_TANH);
    case 3:
        return bt_exp(g, bt_times(g, bt_power(g, x, 2), -0.3));
    default:
        return bt_power(g, bt_plus(g, bt_sigmoid(g, x), -2), draw(d, 2) ? -1 : -2);
    }
}

static bt_value two_operands(drawing *d, bt_value a, bt_value b)
{
    bt_graph *g = d->g;
    switch (draw(d, 5)) {
    case 0:
        return bt_add(g, a, b);
    case 1:
        return bt_subtract(g, a, bt_times(g, b, 0.5));
    case 2:
        return bt_multiply(g, a, bt_tanh(g, b));
    case 3:
        return bt_divide(g, a, bt_plus(g, bt_power(g, b, 2), 1));
    default:
        return bt_select(g, bt_less(g, d->values[0], d->values[2]), a, b);
    }
}

static bt_value across_elements(drawing *d, bt_value x)
{
    bt_graph *g = d->g;
    int dim = draw(d, 3) ? -1 : draw(d, 2);
    x = bt_add(g, x, d->values[1]);
    switch (draw(d, 5)) {
    case 0:
        return bt_mean(g, x, dim, true);
    case 1:
        return bt_max(g, x, dim, true);
    case 2:
        return bt_softmax(g, x, dim);
    case 3:
        return bt_transpose(g, bt_tanh(g, bt_transpose(g, x, 0, 2)), 0, 2);
    default:
        x = bt_affine(g, x, d->values[LEAVES - 1], BT_NONE, 1);
        return bt_mean(g, bt_tanh(g, bt_times(g, x, 0.05)), -1, true);
    }
}

/* the seed */
static bt_value random_graph(bt_graph *g, const int64_t *n)
{
    static const int64_t widths[] = {1, 7, 12, 40, 96, 130, 1032};
    drawing d = {g, .seed = (uint64_t)n[0]};
    bt_dim batch = {1 + draw(&d, 3), BT_ROLE_BATCH}, one = {1, BT_ROLE_NONE};
    bt_dim seq = {draw(&d, 4) ? 1 + draw(&d, 40) : 12, BT_ROLE_SEQ};
    bt_dim embed = {widths[draw(&d, BT_COUNT(widths))], BT_ROLE_EMBED};
    const bt_shape shapes[LEAVES] = {BT_DIMS(batch, seq, embed),
                                     BT_DIMS(batch, seq, embed),
                                     BT_DIMS(embed),
                                     BT_DIMS(batch, seq, one),
                                     BT_SCALAR,
                                     BT_DIMS({3, BT_ROLE_NONE}, embed)};
    for (char name[] = "a"; d.count < LEAVES; name[0]++, d.count++)
        d.values[d.count] = leaf(g, name, shapes[d.count]);
    for (d.values[d.count] = d.values[0]; ++d.count < LEAVES + STEPS;) {
        bt_value a = any_value(&d), b = any_value(&d);
        a = a == d.values[LEAVES - 1] ? d.values[0] : a;
        b = b == d.values[LEAVES - 1] ? d.values[1] : b;
        int kind = draw(&d, 5);
        d.values[d.count] = kind < 2   ? one_operand(&d, a)
                            : kind < 4 ? two_operands(&d, a, b)
                                       : across_elements(&d, a);
    }
    bt_value y = d.values[0];
    for (int i = d.count - 1; i > LEAVES; i -= 3)
        y = bt_add(g, y, d.values[i]);
    return y;
}

static void read_into(bt_graph *g, bt_value value, const io_values *values)
{
    bt_error err;
    float *numbers = malloc(values->count * sizeof *numbers);
    if (bt_read(g, value, numbers, values->count * sizeof *numbers, &err) != BT_OK)
        fail_msg("%s", err.message);
    for (size_t i = 0; i < values->count; i++)
        values->after[i] = numbers[i];
    free(numbers);
}

/* Fills in the trial's results without running its program. */
static void run_eagerly(const op_case *c, const trial *t)
{
    bt_graph *g;
    bt_error err;
    assert_int_equal(bt_eager_open(device_name, 1, &g, &err), BT_OK);
    copied = t;
    bt_value y = c->build(g, c->n);
    bt_backward(
        g, bt_sum_all(g, bt_multiply(g, y, from_trial(g, "dy", BT_IO_DATA, bt_shape_of(g, y)))));
    copied = NULL;
    read_into(g, y, trial_io(t, "y", BT_IO_DATA));
    for (size_t i = 0; i < LEAVES; i++) {
        bt_parameter_info parameter = bt_parameter_at(g, i);
        read_into(g, parameter.gradient, trial_io(t, parameter.name, BT_IO_GRADIENT));
    }
    bt_eager_close(g);
}

static void every_mode_agrees(void **state)
{
    trial eager = trial_create(*state, device, BT_PRECISION_FP32, planned);
    run_eagerly(*state, &eager);
    for (int mode = 0; mode < 2; mode++) {
        trial t = trial_create(*state, device, BT_PRECISION_FP32, mode ? compiled : planned);
        trial_run(&t);
        assert_trials_agree(&t, &eager, mode ? 1e-4 : 1e-5);
        generated_kernels += t.program->graph->generated.count;
        trial_destroy(&t);
    }
    trial_destroy(&eager);
}

static void lowers_to_ptx(void **state)
{
    generate_ptx(*state, BT_PRECISION_FP32, compiled);
}

int main(int argc, char **argv)
{
    device_name = argc > 1 ? argv[1] : device_name;
    bool only_lowers = strcmp(device_name, "ptx") == 0;
    static char names[GRAPHS][32];
    op_case cases[GRAPHS];
    struct CMUnitTest tests[GRAPHS];
    for (int i = 0; i < GRAPHS; i++) {
        snprintf(names[i], sizeof names[i], "seed %d", i);
        cases[i] = (op_case){names[i], random_graph, .n = {i}};
        tests[i] = (struct CMUnitTest){names[i], only_lowers ? lowers_to_ptx : every_mode_agrees,
                                       .initial_state = &cases[i]};
    }
    device = open_device(strcmp(device_name, "cuda") == 0 ? BT_TARGET_CUDA : BT_TARGET_CPU, 2);
    int failures = cmocka_run_group_tests(tests, NULL, NULL);
    bt_device_close(device);
    printf("%zu kernels were generated\n", generated_kernels);
    return failures != 0 || (!only_lowers && bt_compiler_runs() && generated_kernels < GRAPHS);
}
