"""The kernel benchmarks' own checks, at awkward sizes that reach every path of Hopper's kernels."""

import json
import subprocess

import pytest

from tests.gpu.test_ops import SHARDS, run_sharded
from tests.support.project import BUILD
from tests.support.sanitizer import RACECHECK, assert_no_race_of_ours

CHECKS = [
    "gemm edges edges-tf32 edges-fp32",
    "gemm_head edges",
    "attention check",
    "attention time bf16 tf32",
    "experts edges",
    "narrow edges",
    "fused",
    "rows",
    "deltanet edges",
    "decoding edges",
]
SMALL_CHECKS = [
    "gemm edges",
    "gemm_head edges",
    "attention check small bf16",
    "experts small",
    "narrow edges",
    "fused small",
    "rows",
    "deltanet small",
    "decoding small",
]


def command_of(check):
    probe = json.loads(subprocess.check_output([BUILD / "bin/bt-worker", "probe"]))
    if not str(probe["cuda"]["devices"][0]["capability"]).startswith("9"):
        pytest.skip("these kernels need a Hopper GPU")
    program, *arguments = check.split()
    return [BUILD / "bench" / program, *arguments]


@pytest.mark.parametrize("check", CHECKS)
def test_hopper_kernels_match_their_references(check):
    subprocess.run(command_of(check), check=True)


@pytest.mark.parametrize("check", SMALL_CHECKS)
def test_racecheck_finds_nothing_in_hopper_kernels(check):
    """Racecheck is slow and uses one core, so the programs of many cases are sharded."""
    shards = (
        SHARDS
        if check.split()[0] in ("experts", "narrow", "fused", "rows", "deltanet", "decoding")
        else 1
    )
    for report in run_sharded([*RACECHECK, *command_of(check)], {}, shards):
        assert_no_race_of_ours(report)
