"""Every mode alone and in pairs gives the run that one rank gives."""

from itertools import combinations, product

import numpy as np
import pytest

from tests.support import checkpoints

# The modes of one family use the same axis.
FAMILIES = [
    {"data": {"data": 2}} | {f"zero{n}": {"data": 2, "zero": n} for n in (1, 2, 3)},
    {"tensor": {"tensor": 2}},
    {"context": {"context": 2}},
    {"pipeline": {"pipeline": 2}, "interleaved": {"pipeline": 2, "interleave": 2}},
]
ALONE = {name: degrees for family in FAMILIES for name, degrees in family.items()}
PAIRS = {
    f"{a}-{b}": ALONE[a] | ALONE[b]
    for first, second in combinations(FAMILIES, 2)
    for a, b in product(first, second)
}
OTHERS = {
    "data-tensor-pipeline": {"data": 2, "tensor": 2, "pipeline": 2},
    "zero3-on-three": {"data": 3, "zero": 3},
    "zero1-over-context": {"context": 2, "zero": 1},
    "four-stages": {"pipeline": 4},
}
LAYOUTS = ALONE | PAIRS | OTHERS


def settings(layout):
    return {f"parallel.{key}": value for key, value in LAYOUTS[layout].items()}


def assert_same_curves(job, run, tolerance=1e-4):
    for key in ("step", "loss", "grad_norm", "validation_loss"):
        np.testing.assert_allclose(job.curve(run, key), job.curve("one", key), tolerance, 0, key)


def assert_same_state(job, run):
    """Adam's mean holds every tensor's gradients, whose scale the weights would hide."""
    ours, expected = (checkpoints.read(job.checkpoint(name, 10)) for name in (run, "one"))
    assert set(ours) == set(expected)
    for name in expected:
        # A key's bias has no gradient, so Adam turns its rounding errors into full steps.
        if not (name.startswith("weights/") and name.endswith("qkv.bias")):
            assert checkpoints.relative_error(ours[name], expected[name]) < 2e-3, name


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layout_matches_one_rank(job, layout):
    job.train(layout, settings(layout))
    assert_same_curves(job, layout)
    assert_same_state(job, layout)


@pytest.mark.parametrize("layout", ["zero1-context", "zero3-tensor", "zero2-interleaved"])
def test_bf16_stays_near_one_rank(job, layout):
    job.train(f"bf16-{layout}", settings(layout) | {"train.precision": "bf16"})
    assert_same_curves(job, f"bf16-{layout}", 2e-2)


@pytest.mark.parametrize(
    ("layout", "recompute"), [("zero3-tensor", "block"), ("tensor-pipeline", "cheap")]
)
def test_recompute_under_a_layout(job, layout, recompute):
    job.train(recompute, settings(layout) | {"train.recompute": recompute})
    assert_same_curves(job, recompute)


def test_a_run_goes_on_under_other_layouts(job):
    for layout, stop in [("zero3-tensor", 2), ("context-pipeline", 4), ("zero3-on-three", 6)]:
        job.train("moving", settings(layout), [f"--stop-at={stop}"])
    job.train("moving", flags=["--stop-at=8"])
    job.train("moving", settings("zero1-interleaved"))
    assert_same_curves(job, "moving")
    assert_same_state(job, "moving")


def test_resuming_under_one_layout_keeps_the_bits(job):
    """Only one copy of a tied or replicated tensor is saved, so copies that drift would show."""
    layout = settings("tensor-pipeline") | {"train.precision": "bf16"}
    job.train("unbroken", layout)
    job.train("broken", layout, ["--stop-at=4"])
    job.train("broken", layout)
    for key in ("loss", "grad_norm"):
        np.testing.assert_array_equal(job.curve("broken", key), job.curve("unbroken", key))
