"""The op harness on the GPU: with each set of kernels, and under compute-sanitizer."""

import os
import subprocess

import pytest

from tests.support.project import BUILD

SHARDS = max(1, min(8, len(os.sched_getaffinity(0)) // 2))
KERNELS = {"fastest": {}, "portable": {"BT_PORTABLE_KERNELS": "1"}}
HARNESS = BUILD / "tests/ops_cuda"


def run_sharded(command, env):
    env = os.environ | env | {"OMP_WAIT_POLICY": "passive"}
    shards = [
        subprocess.Popen(command, env=env | {"BT_TEST_SHARD": f"{shard}/{SHARDS}"})
        for shard in range(SHARDS)
    ]
    assert [shard.wait() for shard in shards] == [0] * SHARDS


@pytest.mark.parametrize("kernels", KERNELS)
def test_every_op_matches_the_cpu(kernels):
    run_sharded([HARNESS], KERNELS[kernels])


def test_random_graphs_agree_eager_planned_and_compiled():
    subprocess.run([BUILD / "tests/ops_random", "cuda"], check=True)


@pytest.mark.parametrize("kernels", KERNELS)
@pytest.mark.parametrize("tool", ["memcheck", "racecheck"])
def test_compute_sanitizer_is_clean(tool, kernels):
    command = ["compute-sanitizer", f"--tool={tool}", "--error-exitcode=1"]
    # racecheck reports hazards inside one of cuBLAS's own kernels for Hopper.
    command += ["--kernel-name-exclude", "kns=nvjet"] * (tool == "racecheck")
    run_sharded([*command, HARNESS, "small"], KERNELS[kernels] | {"BT_EXACT_MEMORY": "1"})
