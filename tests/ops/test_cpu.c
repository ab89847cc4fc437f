/* Every op on the CPU: its gradients against finite differences, and each way of compiling or
 * running it against the plainest. */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "ops/ops.h"
#include "runtime/kernel_cache.h"
#include "tests/ops/harness.h"

static const bt_compile_options plain = {.name = "case"};
static const bt_compile_options fused = {.name = "case", .fuse = true, .generate = true};
static bt_device *one_thread, *three_threads;

/* y . dy, after moving the parameter by `step` along a seeded direction. */
static double objective(const trial *t, const io_values *parameter, double step, uint64_t key)
{
    size_t bytes = parameter->count * sizeof(double);
    double *original = memcpy(malloc(bytes), parameter->before, bytes);
    for (size_t i = 0; i < parameter->count; i++)
        parameter->before[i] += step * seeded_normal(key, i);
    trial_run(t);
    memcpy(parameter->before, original, bytes);
    free(original);

    const io_values *y = trial_io(t, "y", BT_IO_DATA), *dy = trial_io(t, "dy", BT_IO_DATA);
    double sum = 0;
    for (size_t i = 0; i < y->count; i++)
        sum += y->after[i] * dy->before[i];
    return sum;
}

static void check_gradient(const trial *t, const trial *probe, const bt_graph_io *io, uint64_t key)
{
    const char *name = io->name.text;
    const io_values *gradient = trial_io(t, name, BT_IO_GRADIENT);
    double slope = 0, squares = 0;
    for (size_t i = 0; i < gradient->count; i++) {
        slope += gradient->after[i] * seeded_normal(key, i);
        squares += gradient->after[i] * gradient->after[i];
    }
    const io_values *parameter = trial_io(probe, name, io->kind);
    /* A short step misses the kinks of a ReLU or a router. A long one rises above the rounding of
     * a small difference of large terms, such as a KL divergence. A wrong gradient fails both. */
    static const double steps[] = {0.001, 0.008};
    double measured[BT_COUNT(steps)];
    for (size_t i = 0; i < BT_COUNT(steps); i++) {
        double step = steps[i] * (io->init_std > 0 ? io->init_std : 1);
        double above = objective(probe, parameter, step, key);
        double below = objective(probe, parameter, -step, key);
        measured[i] = (above - below) / (2 * step);
        /* A random direction sees an error as a share of the gradient's norm. fp32 adds its own. */
        if (fabs(measured[i] - slope) <= 2e-3 * sqrt(squares) + 1e-7 * fabs(above) / step + 1e-6)
            return;
    }
    fail_msg("%s: the gradient gives %.6g, and finite differences %.6g and %.6g", name, slope,
             measured[0], measured[1]);
}

static void gradients_match_finite_differences(void **state)
{
    trial t = trial_create(*state, one_thread, BT_PRECISION_FP32, plain);
    trial probe = trial_create(*state, one_thread, BT_PRECISION_FP32, plain);
    trial_run(&t);
    BT_EACH(io, t.program->graph->ios)
        for (uint64_t key = 1; key <= 2 && bt_graph_io_is_parameter(io); key++)
            check_gradient(&t, &probe, io, key);
    trial_destroy(&t);
    trial_destroy(&probe);
}

static void check_variant(const op_case *c, const trial *reference, bt_device *device,
                          bt_precision precision, bt_compile_options options, double tolerance)
{
    trial variant = trial_create(c, device, precision, options);
    trial_run(&variant);
    assert_trials_agree(&variant, reference, tolerance);
    trial_destroy(&variant);
}

static const bt_compile_options hoisting = {.name = "case", .fuse = true, .micro_batches = 2};

/* A later micro-batch reads what the first one made of the weights. */
static void check_hoisting(const op_case *c, bt_precision precision)
{
    bt_compile_options options = hoisting;
    options.micro_batches = 0;
    trial reference = trial_create(c, one_thread, precision, options);
    trial later = trial_create(c, one_thread, precision, hoisting);
    trial_run(&reference);
    bt_executable_set_micro_batch(later.executable, BT_FIRST_MICRO_BATCH);
    trial_run(&later);
    bt_executable_set_micro_batch(later.executable, BT_LAST_MICRO_BATCH);
    trial_run_again(&later);
    assert_trials_agree(&later, &reference, 0);
    trial_destroy(&later);
    trial_destroy(&reference);
}

static void variants_agree(void **state)
{
    trial reference = trial_create(*state, one_thread, BT_PRECISION_FP32, fused);
    trial_run(&reference);
    check_variant(*state, &reference, one_thread, BT_PRECISION_FP32, plain, 1e-5);
    check_variant(*state, &reference, one_thread, BT_PRECISION_BF16, fused, 3e-2);
    check_variant(*state, &reference, one_thread, BT_PRECISION_BF16, plain, 3e-2);
    if (uses_fp8(*state))
        check_variant(*state, &reference, one_thread, BT_PRECISION_FP8, fused, FP8_TOLERANCE);
    check_hoisting(*state, uses_fp8(*state) ? BT_PRECISION_FP8 : BT_PRECISION_BF16);
    check_variant(*state, &reference, three_threads, BT_PRECISION_FP32, fused, 0);
    bt_compile_options options = fused;
    for (options.recompute = BT_RECOMPUTE_CHEAP; options.recompute <= BT_RECOMPUTE_BLOCK;
         options.recompute++)
        check_variant(*state, &reference, one_thread, BT_PRECISION_FP32, options, 1e-6);
    trial_destroy(&reference);
}

static bool some_case_uses(const bt_op *op)
{
    bool used = false;
    const bt_compile_options ways[] = {plain, fused, hoisting};
    for (size_t i = 0; i < BT_COUNT(ways) * op_case_count && !used; i++) {
        const op_case *c = &op_cases[i / BT_COUNT(ways)];
        if (c->large)
            continue;
        bt_program *program = compile_case(c, BT_PRECISION_FP8, ways[i % BT_COUNT(ways)]);
        BT_EACH(node, program->graph->nodes)
            used |= node->op == op;
        bt_program_destroy(program);
    }
    return used;
}

static bool needs_ranks(const bt_op *op)
{
    return (op->communicates && !op->flops) || op == &bt_op_own_part || op == &bt_op_pool_rows ||
           op == &bt_op_rows_were_evicted || op == &bt_op_unpool_rows ||
           op == &bt_op_sole_expert_choices || op == &bt_op_experts_up_gradient;
}

static void every_op_has_a_case(void **state)
{
    (void)state;
    static const bt_op *const ops[] = {
#define BT_OP(name) &bt_op_##name,
#include "ops/ops.def"
#undef BT_OP
    };
    /* A collective, the row pool and ZB-V's split of the experts need several ranks, which
     * tests/parallel has. And tests/serving samples. */
    const bool generates = bt_compiler_runs();
    for (size_t i = 0; i < BT_COUNT(ops); i++)
        if (!needs_ranks(ops[i]) && ops[i] != &bt_op_sample &&
            (generates || (ops[i] != &bt_op_generated && ops[i] != &bt_op_column_sum)) &&
            !some_case_uses(ops[i]))
            fail_msg("no case uses %s", ops[i]->name);
}

static bool is_differentiable(const op_case *c)
{
    return !c->large && !c->forward_only;
}

static bool is_small(const op_case *c)
{
    return !c->large;
}

int main(void)
{
    one_thread = open_device(BT_TARGET_CPU, 1);
    three_threads = open_device(BT_TARGET_CPU, 3);
    const struct CMUnitTest coverage[] = {cmocka_unit_test(every_op_has_a_case)};
    int failures = cmocka_run_group_tests(coverage, NULL, NULL);
    failures += run_on_cases("gradients", gradients_match_finite_differences, is_differentiable);
    failures += run_on_cases("variants", variants_agree, is_small);
    bt_device_close(one_thread);
    bt_device_close(three_threads);
    return failures != 0;
}
