"""The kernel benchmarks' own checks, at awkward sizes that reach every path of Hopper's kernels."""

import json
import subprocess

import pytest

from tests.support.project import BUILD

CHECKS = [
    "gemm edges edges-tf32 edges-fp32",
    "gemm_head edges",
    "attention check",
    "attention time bf16 tf32",
    "experts edges",
    "narrow edges",
    "decoding edges",
]


@pytest.mark.parametrize("check", CHECKS)
def test_hopper_kernels_match_their_references(check):
    probe = json.loads(subprocess.check_output([BUILD / "bin/bt-worker", "probe"]))
    if not str(probe["cuda"]["devices"][0]["capability"]).startswith("9"):
        pytest.skip("these kernels need a Hopper GPU")
    program, *arguments = check.split()
    subprocess.run([BUILD / "bench" / program, *arguments], check=True)
