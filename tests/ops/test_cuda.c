/* Every op on a GPU, against the CPU. With the argument "small" it leaves out the large cases and
 * the repeats, for compute-sanitizer. With "ptx" it only generates its kernels, and needs no GPU.
 */
#include <fnmatch.h>
#include <stdlib.h>
#include <string.h>

#include "tests/ops/harness.h"

static const bt_compile_options fused = {.name = "case", .fuse = true, .generate = true};
static bt_device *cpu, *gpu;
static bool small_only;

static void check_on_gpu(const op_case *c, const trial *reference, bt_precision precision,
                         bt_compile_options options, double tolerance)
{
    trial first = trial_create(c, gpu, precision, options);
    trial_run(&first);
    assert_trials_agree(&first, reference, tolerance);
    if (!small_only) {
        /* Its second run is a CUDA graph's. A result that moves between runs is a race. */
        trial again = trial_create(c, gpu, precision, options);
        for (int run = 0; run < 2; run++) {
            trial_run(&again);
            assert_trials_agree(&again, &first, 0);
        }
        trial_destroy(&again);
    }
    trial_destroy(&first);
}

static void gpu_matches_cpu(void **state)
{
    const op_case *c = *state;
    trial reference =
        trial_create(c, cpu, BT_PRECISION_FP32, (bt_compile_options){.name = "case", .fuse = true});
    trial_run(&reference);
    check_on_gpu(c, &reference, BT_PRECISION_FP32, fused, 2e-5);
    check_on_gpu(c, &reference, BT_PRECISION_TF32, fused, 4e-3);
    check_on_gpu(c, &reference, BT_PRECISION_BF16, fused, 3e-2);
    if (uses_fp8(c))
        check_on_gpu(c, &reference, BT_PRECISION_FP8, fused, FP8_TOLERANCE);
    if (!c->large)
        check_on_gpu(c, &reference, BT_PRECISION_BF16, (bt_compile_options){.name = "case"}, 3e-2);
    trial_destroy(&reference);
}

static void lowers_to_ptx(void **state)
{
    for (bt_precision precision = 0; precision <= BT_PRECISION_FP8; precision++)
        generate_ptx(*state, precision, fused);
}

/* BT_TEST_SHARD=I/N takes every Nth case, so that several processes can share the work.
 * BT_TEST_CASES is a shell pattern for their names. */
static bool is_chosen(const op_case *c)
{
    char *rest = getenv("BT_TEST_SHARD");
    long shard = rest ? strtol(rest, &rest, 10) : 0, shards = rest ? strtol(rest + 1, NULL, 10) : 1;
    const char *pattern = getenv("BT_TEST_CASES");
    if (pattern && fnmatch(pattern, c->name, FNM_EXTMATCH) != 0)
        return false;
    return (c - op_cases) % shards == shard && !(small_only && c->large);
}

int main(int argc, char **argv)
{
    if (argc > 1 && strcmp(argv[1], "ptx") == 0)
        return run_on_cases("ptx", lowers_to_ptx, is_chosen) != 0;
    small_only = argc > 1 && strcmp(argv[1], "small") == 0;
    cpu = open_device(BT_TARGET_CPU, 4);
    gpu = open_device(BT_TARGET_CUDA, 0);
    int failures = run_on_cases("cuda", gpu_matches_cpu, is_chosen);
    bt_device_close(gpu);
    bt_device_close(cpu);
    return failures != 0;
}
