"""Whole runs in fp8. The CPU emulates E4M3, so they run there too."""

import numpy as np
import pytest

from tests.support.project import MODELS, Project

LAYOUTS = {
    "zero3": {"parallel.data": 2, "parallel.zero": 3},
    "pipeline": {"parallel.pipeline": 2},
}
STEPS = 40


@pytest.fixture(scope="module")
def job(tmp_path_factory, device):
    """Wide enough for the tensor cores' fp8 tiles."""
    project = Project(tmp_path_factory.mktemp("fp8"), device)
    project.spec["model"] = MODELS["llama"] | {"width": 128, "hidden": 256, "context": 32}
    project.spec["train"] |= {"steps": STEPS, "batch": 8, "micro_batch": 4, "precision": "fp8"}
    project.train("bf16", {"train.precision": "bf16"})
    project.train("fp8")
    return project


def assert_learns_as_bf16_does(job, run):
    ours, expected = job.curve(run, "loss"), job.curve("bf16", "loss")
    assert ours[0] > 4 and ours[-1] < 2
    assert not np.array_equal(ours, expected)
    np.testing.assert_allclose(ours, expected, 0.03)
    np.testing.assert_allclose(
        job.curve(run, "grad_norm")[:5], job.curve("bf16", "grad_norm")[:5], 0.05
    )


def test_fp8_learns_and_resumes_with_the_same_bits(job):
    assert_learns_as_bf16_does(job, "fp8")
    job.train("broken", flags=["--stop-at=7"])
    job.train("broken")
    np.testing.assert_array_equal(job.curve("broken", "loss"), job.curve("fp8", "loss"))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_fp8_under_a_layout(job, layout):
    job.train(layout, LAYOUTS[layout])
    assert_learns_as_bf16_does(job, layout)


@pytest.mark.parametrize("layout", [{}, {"parallel.data": 2, "parallel.expert": 2}], ids=str)
def test_experts_in_fp8(tmp_path, device, layout):
    """Under expert parallelism the backward pass repeats the up-projection."""
    project = Project(tmp_path, device)
    project.spec["model"] = MODELS["moe"] | {"width": 64, "hidden": 64, "context": 32}
    project.spec["train"] |= {"steps": 12, "batch": 8, "micro_batch": 4, "precision": "fp8"}
    project.train("bf16", {"train.precision": "bf16"})
    project.train("fp8", layout)
    for metric, tolerance in (("loss", 0.01), ("grad_norm", 0.1)):
        np.testing.assert_allclose(
            project.curve("fp8", metric), project.curve("bf16", metric), tolerance
        )
