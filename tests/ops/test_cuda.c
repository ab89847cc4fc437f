/* Every op on a GPU, against the CPU. With the argument "small" it leaves out the large cases and
 * the repeats, for compute-sanitizer. With "ptx" it only generates its kernels, and needs no GPU.
 * With "fault" it checks what a failed allocation is blamed on, which spoils the process's context.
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

static void a_fault_is_not_taken_for_a_lack_of_memory(void **state)
{
    (void)state;
    bt_device *device = open_device(BT_TARGET_CUDA, 0);
    bt_error err = {0};
    void *memory;
    assert_int_equal(bt_device_allocate(device, 2 * device->info.memory_bytes, &memory, &err),
                     BT_NO_MEMORY);

    const bt_fill_args nowhere = {.type = BT_REAL_F32, .count = 1, .y = NULL};
    assert_null(device->backend->kernels.fill(&nowhere, &device->launch));
    char byte;
    assert_int_equal(bt_device_download(device, &byte, device->launch.scratch, 1, &err), BT_FAILED);
    assert_int_equal(bt_device_allocate(device, (size_t)1 << 30, &memory, &err), BT_FAILED);
    assert_non_null(strstr(err.message, "illegal memory access"));
    bt_device_close(device);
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
    if (argc > 1 && strcmp(argv[1], "fault") == 0) {
        const struct CMUnitTest tests[] = {
            cmocka_unit_test(a_fault_is_not_taken_for_a_lack_of_memory)};
        return cmocka_run_group_tests(tests, NULL, NULL);
    }
    small_only = argc > 1 && strcmp(argv[1], "small") == 0;
    cpu = open_device(BT_TARGET_CPU, 4);
    gpu = open_device(BT_TARGET_CUDA, 0);
    int failures = run_on_cases("cuda", gpu_matches_cpu, is_chosen);
    bt_device_close(gpu);
    bt_device_close(cpu);
    return failures != 0;
}
