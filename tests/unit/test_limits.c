/* Limits are read from trees laid out as Slurm's cgroup plugins and Docker lay them out. */
#include <libgen.h>
#include <limits.h>
#include <stdlib.h>

#include "base/limits.h"
#include "tests/unit/scratch.h"

static void put(const char *path, const char *text)
{
    bt_path folder = bt_path_format("%s", path);
    assert_ok(bt_folder_create(dirname(folder.text), &test_error));
    scratch_write_text(path, text);
}

static void a_v2_limit_is_found_on_the_job_above_the_task(void **state)
{
    (void)state;
    put("proc/self/mountinfo", "22 1 0:20 / /proc rw - proc proc rw\n"
                               "30 24 0:26 / /cg rw,nosuid shared:4 - cgroup2 cgroup2 rw\n");
    put("proc/self/cgroup", "0::/slurmstepd.scope/job_7/step_0/user/task_0\n");
    put("cg/slurmstepd.scope/job_7/step_0/user/task_0/memory.max", "max\n");
    put("cg/slurmstepd.scope/job_7/step_0/user/task_0/cpu.max", "max 100000\n");
    put("cg/slurmstepd.scope/job_7/step_0/memory.max", "9000\n");
    put("cg/slurmstepd.scope/job_7/step_0/memory.current", "100\n");
    put("cg/slurmstepd.scope/job_7/memory.max", "8000\n");
    put("cg/slurmstepd.scope/job_7/memory.current", "5000\n");
    put("cg/slurmstepd.scope/job_7/memory.stat",
        "anon 1500\ninactive_file 3000\nactive_file 400\n");
    put("cg/slurmstepd.scope/cpu.max", "350000 100000\n");
    bt_cgroup_limits limits = bt_cgroup_limits_read(".");
    assert_int_equal(limits.memory_bytes, 8000);
    assert_int_equal(limits.free_memory_bytes, 8000 - 1600);
    assert_int_equal(limits.cores, 3);

    put("cg/slurmstepd.scope/job_7/memory.high", "1000\n");
    assert_int_equal(bt_cgroup_limits_read(".").free_memory_bytes, 0);
}

static void v1_controllers_are_followed_each_in_its_own_mount(void **state)
{
    (void)state;
    put("proc/self/mountinfo", "31 24 0:27 / /cg/cpuset rw - cgroup cgroup rw,cpuset\n"
                               "32 24 0:28 / /cg/cpu,cpuacct rw - cgroup cgroup rw,cpu,cpuacct\n"
                               "33 24 0:29 / /cg/memory rw - cgroup cgroup rw,memory\n"
                               "34 24 0:30 / /cg/unified rw - cgroup2 cgroup2 rw\n");
    put("proc/self/cgroup", "5:cpuset:/other\n4:memory:/slurm/uid_1/job_7/step_0/task_0\n"
                            "3:cpu,cpuacct:/slurm/uid_1\n0::/\n");
    put("cg/memory/slurm/uid_1/job_7/step_0/task_0/memory.limit_in_bytes", "9223372036854771712\n");
    put("cg/memory/slurm/uid_1/job_7/memory.limit_in_bytes", "4000\n");
    put("cg/memory/slurm/uid_1/job_7/memory.usage_in_bytes", "3000\n");
    put("cg/memory/slurm/uid_1/job_7/memory.stat", "inactive_file 1\ntotal_inactive_file 2000\n");
    put("cg/memory/slurm/uid_1/job_8/memory.limit_in_bytes", "10\n");
    put("cg/cpu,cpuacct/slurm/uid_1/cpu.cfs_quota_us", "-1\n");
    put("cg/cpu,cpuacct/slurm/cpu.cfs_quota_us", "50000\n");
    put("cg/cpu,cpuacct/slurm/cpu.cfs_period_us", "100000\n");
    bt_cgroup_limits limits = bt_cgroup_limits_read(".");
    assert_int_equal(limits.memory_bytes, 4000);
    assert_int_equal(limits.free_memory_bytes, 3000);
    assert_int_equal(limits.cores, 1);
}

static void a_container_sees_only_its_own_subtree(void **state)
{
    (void)state;
    bt_cgroup_limits none = bt_cgroup_limits_read(".");
    assert_true(none.memory_bytes == SIZE_MAX && none.cores == INT_MAX);
    put("proc/self/mountinfo", "33 24 0:29 /docker/ab /cg rw - cgroup cgroup rw,memory\n");
    put("proc/self/cgroup", "4:memory:/docker/ab/inner\n");
    put("cg/memory.limit_in_bytes", "7000\n");
    put("cg/inner/memory.limit_in_bytes", "6000\n");
    assert_int_equal(bt_cgroup_limits_read(".").memory_bytes, 6000);
}

static void ranks_share_the_allocation_whether_or_not_slurm_binds_them(void **state)
{
    (void)state;
    unsetenv("SLURMD_NODENAME");
    int allowed = bt_host_cores_per_rank(1);
    if (allowed < 2 || bt_cgroup_limits_read("").cores != INT_MAX)
        skip(); /* one core, or a quota, leaves nothing to tell apart */
    setenv("SLURM_CPUS_ON_NODE", "1", 1);
    assert_int_equal(bt_host_cores_per_rank(1), allowed); /* as on a login node under salloc */
    setenv("SLURMD_NODENAME", "n1", 1);
    assert_int_equal(bt_host_cores_per_rank(1), 1);
    setenv("SLURM_CPUS_ON_NODE", bt_path_format("%d", 8 * allowed).text, 1);
    assert_int_equal(bt_host_cores_per_rank(8), allowed);
    assert_int_equal(bt_host_cores_per_rank(8 * allowed), 1);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        SCRATCH_TEST(a_v2_limit_is_found_on_the_job_above_the_task),
        SCRATCH_TEST(v1_controllers_are_followed_each_in_its_own_mount),
        SCRATCH_TEST(a_container_sees_only_its_own_subtree),
        cmocka_unit_test(ranks_share_the_allocation_whether_or_not_slurm_binds_them),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
