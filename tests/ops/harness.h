/* Runs a case on a device, with seeded values in every graph input. */
#ifndef BT_TESTS_OPS_HARNESS_H
#define BT_TESTS_OPS_HARNESS_H

#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>

#include "passes/compile.h"
#include "runtime/executable.h"
#include "tests/ops/cases.h"

typedef struct {
    size_t count;
    double *before, *after; /* the same for every precision, device and set of passes */
    bt_tensor tensor;
} io_values;

typedef struct {
    bt_program *program;
    bt_executable *executable;
    bt_tensor arena;
    io_values *ios;
} trial;

/* The result is the graph output "y", and its gradient the input "dy". */
bt_program *compile_case(const op_case *c, bt_precision precision, bt_compile_options options);

/* Puts the case's GPU kernels into the cache. */
void generate_ptx(const op_case *c, bt_precision precision, bt_compile_options options);

/* e4m3 rounds by up to a sixteenth, and a gradient has been through several GEMMs. */
#define FP8_TOLERANCE 0.15
bool uses_fp8(const op_case *c);

bt_device *open_device(bt_target target, int threads);
trial trial_create(const op_case *c, bt_device *device, bt_precision precision,
                   bt_compile_options options);
void trial_destroy(trial *t);

/* Writes `before`, poisons the arena and the results, runs, and reads `after`. For a gradient,
 * `after` is what the run added to it. */
void trial_run(const trial *t);
void trial_run_again(const trial *t); /* with the arena as the last run left it */

io_values *trial_io(const trial *t, const char *name, bt_graph_io_kind kind); /* or NULL */

/* Every result is within `tolerance` of the reference's, as a share of its size. */
void assert_trials_agree(const trial *actual, const trial *reference, double tolerance);

double seeded_normal(uint64_t key, size_t index);

/* Runs `test` on each chosen case, as a test of its own with the case as its state. */
int run_on_cases(const char *group, CMUnitTestFunction test, bool (*is_chosen)(const op_case *c));

#endif
