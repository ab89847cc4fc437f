#include "tests/ops/harness.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <xxhash.h>

#include "graph/autodiff.h"
#include "ops/ops.h"
#include "runtime/kernel_cache.h"

static bt_error err;

static void check(bt_status status)
{
    if (status != BT_OK)
        fail_msg("%s", err.message);
}

bt_program *compile_case(const op_case *c, bt_precision precision, bt_compile_options options)
{
    bt_graph *g;
    check(bt_graph_create(precision, &g, &err));
    bt_value y = c->build(g, c->n);
    if (y) {
        bt_output(g, "y", y);
        bt_graph_io dy = {.name = {"dy"}, .init_std = 1};
        bt_differentiate(g, y, bt_graph_io_add(g, dy, *bt_type_of(g, y)));
    }
    bt_program *program;
    check(bt_compile(g, &options, &program, &err));
    return program;
}

void generate_ptx(const op_case *c, bt_precision precision, bt_compile_options options)
{
    options.target = BT_TARGET_CUDA;
    bt_program *program = compile_case(c, precision, options);
    check(bt_kernels_build(program->graph, "ptx", &err));
    bt_program_destroy(program);
}

/* Whole models are left out: their errors compound, and tests/models/test_fp8.py trains them. */
bool uses_fp8(const op_case *c)
{
    bt_program *program = compile_case(c, BT_PRECISION_FP8, (bt_compile_options){.name = "case"});
    bool used = false;
    BT_EACH(node, program->graph->nodes)
        used |= node->op == &bt_op_quantize && program->graph->blocks == 0;
    bt_program_destroy(program);
    return used;
}

bt_device *open_device(bt_target target, int threads)
{
    const bt_backend *backend;
    int count;
    bt_device *device;
    check(bt_backend_find(target, &backend, &count, &err));
    check(bt_device_open(backend, 0, threads, &device, &err));
    return device;
}

/* A sum of four uniform numbers is normal enough, and quick. */
double seeded_normal(uint64_t key, size_t index)
{
    uint64_t bits = bt_random_key(key, index), sum = 0;
    for (int i = 0; i < 4; i++)
        sum += (bits >> (16 * i)) & 0xffff;
    return ((double)sum / 0xffff - 2) * sqrt(3);
}

static double cut_to_bf16(double number)
{
    return bt_bits_float(bt_float_bits((float)number) & 0xffff0000);
}

/* Reals are exact in bf16, so that every precision starts from the same numbers. Coefficients and
 * gradients get some noise, or a forgotten norm weight or fused residual would go unnoticed. */
static void sample_inputs(const bt_graph_io *io, io_values *values)
{
    uint64_t key = XXH3_64bits_withSeed(io->name.text, strlen(io->name.text), io->kind);
    bool real = bt_dtype_is_real(values->tensor.type.dtype);
    bool noisy = io->kind == BT_IO_COEFFICIENTS || io->kind == BT_IO_GRADIENT;
    double init_std = noisy ? 0.25 : io->init_std;
    for (size_t i = 0; i < values->count; i++) {
        if (!io->in)
            values->before[i] = NAN;
        else if (real)
            values->before[i] = cut_to_bf16(io->mean + init_std * seeded_normal(key, i));
        else
            values->before[i] = io->mean + (double)(bt_random_key(key, i) % (uint64_t)init_std);
    }
}

trial trial_create(const op_case *c, bt_device *device, bt_precision precision,
                   bt_compile_options options)
{
    options.target = device->backend->target;
    trial t = {.program = compile_case(c, precision, options)};
    bt_dim arena = {(int64_t)t.program->arena_bytes[BT_ARENA_SCRATCH] / 4 + 1, BT_ROLE_NONE};
    check(bt_tensor_create(device, (bt_type){BT_F32, BT_DIMS(arena)}, &t.arena, &err));
    check(bt_executable_create(t.program, device, NULL, (void *[BT_ARENA_COUNT]){t.arena.data},
                               &t.executable, &err));

    const bt_graph *g = t.program->graph;
    t.ios = calloc(g->ios.count, sizeof *t.ios);
    BT_EACH(io, g->ios) {
        io_values *values = &t.ios[io - g->ios.items];
        check(bt_tensor_create(device, *bt_graph_io_type(g, io), &values->tensor, &err));
        check(bt_executable_bind(t.executable, io->name.text, io->kind, &values->tensor, &err));
        values->count = (size_t)bt_shape_elements(&values->tensor.type.shape);
        values->before = calloc(values->count, sizeof(double));
        values->after = calloc(values->count, sizeof(double));
        sample_inputs(io, values);
    }
    return t;
}

void trial_destroy(trial *t)
{
    for (size_t i = 0; i < t->program->graph->ios.count; i++) {
        bt_tensor_release(&t->ios[i].tensor);
        free(t->ios[i].before);
        free(t->ios[i].after);
    }
    free(t->ios);
    bt_executable_destroy(t->executable);
    bt_tensor_release(&t->arena);
    bt_program_destroy(t->program);
}

static void write_io(const io_values *values)
{
    void *host = malloc(bt_type_bytes(&values->tensor.type));
    bt_element type = bt_element_of(values->tensor.type.dtype);
    for (int64_t i = 0; i < (int64_t)values->count; i++) {
        if (bt_element_is_real(type))
            bt_store_real(host, type, i, (float)values->before[i]);
        else
            bt_store_integer(host, type, i, (int64_t)values->before[i]);
    }
    check(bt_tensor_write(&values->tensor, host, &err));
    free(host);
}

static void read_io(const io_values *values, bool is_gradient)
{
    void *host = malloc(bt_type_bytes(&values->tensor.type));
    check(bt_tensor_read(&values->tensor, host, &err));
    for (size_t i = 0; i < values->count; i++) {
        double number = bt_load_real(host, bt_element_of(values->tensor.type.dtype), (int64_t)i);
        values->after[i] = is_gradient ? number - values->before[i] : number;
    }
    free(host);
}

void trial_run(const trial *t)
{
    check(bt_tensor_fill(&t->arena, NAN, 0, 0, 0, &err));
    trial_run_again(t);
}

void trial_run_again(const trial *t)
{
    const bt_graph *g = t->program->graph;
    for (size_t i = 0; i < g->ios.count; i++)
        write_io(&t->ios[i]);
    check(bt_executable_run(t->executable, BT_SEGMENT_FORWARD, &err));
    BT_EACH(io, g->ios)
        if (io->out)
            read_io(&t->ios[io - g->ios.items], io->kind == BT_IO_GRADIENT);
}

io_values *trial_io(const trial *t, const char *name, bt_graph_io_kind kind)
{
    const bt_graph_io *io = bt_graph_io_find(t->program->graph, name, kind);
    return io ? &t->ios[io - t->program->graph->ios.items] : NULL;
}

/* The worst element is checked too, since a few wrong ones vanish in the norm of a large tensor. */
static void assert_close(const char *name, const io_values *actual, const io_values *reference,
                         double tolerance)
{
    double error_squares = 0, squares = 0, worst = 0, largest = 0;
    for (size_t i = 0; i < reference->count; i++) {
        double error = actual->after[i] - reference->after[i];
        error_squares += error * error;
        squares += reference->after[i] * reference->after[i];
        worst = fmax(worst, fabs(error));
        largest = fmax(largest, fabs(reference->after[i]));
    }
    /* A result that is zero on paper still carries the rounding of its terms. */
    const double least_size = 0.05;
    double overall =
        sqrt(error_squares / fmax(squares, least_size * least_size * reference->count));
    worst /= fmax(largest, least_size);
    if (!(overall <= tolerance && worst <= 3 * tolerance))
        fail_msg("%s is off by %.3g overall and %.3g at worst; %.3g is allowed", name, overall,
                 worst, tolerance);
}

void assert_trials_agree(const trial *actual, const trial *reference, double tolerance)
{
    const bt_graph *g = reference->program->graph;
    BT_EACH(io, g->ios) {
        const io_values *expected = &reference->ios[io - g->ios.items];
        bool rounded = tolerance > 0 && expected->tensor.type.dtype == BT_BF16;
        if (io->out)
            assert_close(io->name.text, trial_io(actual, io->name.text, io->kind), expected,
                         rounded ? fmax(tolerance, 0x1p-8) : tolerance);
    }
}

int run_on_cases(const char *group, CMUnitTestFunction test, bool (*is_chosen)(const op_case *c))
{
    struct CMUnitTest *tests = calloc(op_case_count, sizeof *tests);
    size_t count = 0;
    for (const op_case *c = op_cases; c < op_cases + op_case_count; c++)
        if (is_chosen(c))
            tests[count++] = (struct CMUnitTest){c->name, test, .initial_state = (void *)c};
    int failures = _cmocka_run_group_tests(group, tests, count, NULL, NULL);
    free(tests);
    return failures;
}
