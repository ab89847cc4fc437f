"""The op harness on the GPU: with each set of kernels, and under compute-sanitizer."""

import os
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.project import BUILD
from tests.support.sanitizer import RACECHECK, assert_no_race_of_ours

SHARDS = max(1, min(8, len(os.sched_getaffinity(0)) // 2))
KERNELS = {"fastest": {}, "portable": {"BT_PORTABLE_KERNELS": "1"}}
HARNESS = BUILD / "tests/ops_cuda"


def run_sharded(command, env, count=SHARDS):
    """Returns each shard's output."""

    def run(shard):
        own = {"OMP_WAIT_POLICY": "passive", "BT_TEST_SHARD": f"{shard}/{count}"}
        return subprocess.run(
            command, env=os.environ | env | own, stdout=subprocess.PIPE, text=True
        )

    with ThreadPoolExecutor(count) as pool:
        shards = list(pool.map(run, range(count)))
    print(*(shard.stdout for shard in shards))
    assert [shard.returncode for shard in shards] == [0] * count
    return [shard.stdout for shard in shards]


def sanitize(kernels, sanitizer):
    return run_sharded([*sanitizer, HARNESS, "small"], KERNELS[kernels] | {"BT_EXACT_MEMORY": "1"})


@pytest.mark.parametrize("kernels", KERNELS)
def test_every_op_matches_the_cpu(kernels):
    run_sharded([HARNESS], KERNELS[kernels])


def test_random_graphs_agree_eager_planned_and_compiled():
    subprocess.run([BUILD / "tests/ops_random", "cuda"], check=True)


def test_a_fault_is_not_taken_for_a_lack_of_memory():
    subprocess.run([HARNESS, "fault"], check=True)


@pytest.mark.parametrize("kernels", KERNELS)
def test_memcheck_is_clean(kernels):
    sanitize(kernels, ["compute-sanitizer", "--tool=memcheck", "--error-exitcode=1"])


@pytest.mark.parametrize("kernels", KERNELS)
def test_racecheck_finds_nothing_in_our_kernels(kernels):
    for report in sanitize(kernels, RACECHECK):
        assert_no_race_of_ours(report)
