"""Every mode alone and in pairs gives the run that one rank gives."""

from itertools import combinations, cycle, product

import numpy as np
import pytest

from tests.support import checkpoints
from tests.support.project import MODELS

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
# Experts are shared out among data or context ranks, of which there may be more.
WITH_EXPERTS = {
    f"expert-{name}": {"expert": 2} | degrees | ({"data": 4} if "data" in degrees else {})
    for name, degrees in ALONE.items()
} | {"expert": {"expert": 2}, "expert-zero3-alone": {"expert": 2, "zero": 3}}
LAYOUTS = ALONE | PAIRS | OTHERS | WITH_EXPERTS

SHARDED = {"data": 4, "shard": 2, "zero": 3}
HSDP = {f"hsdp{n}": SHARDED | {"zero": n} for n in (1, 2, 3)} | {
    "hsdp-over-context": SHARDED | {"data": 2, "context": 2},
    "hsdp-expert": SHARDED | {"expert": 2},
}
MORE_HSDP = {
    f"hsdp{n}-{name}": SHARDED | {"zero": n} | ALONE[name]
    for n, name in zip(cycle((3, 1, 2)), ["tensor", "context", "pipeline", "interleaved"])
} | {
    "hsdp-of-three": SHARDED | {"data": 6, "shard": 3},
    "hsdp-three-times": SHARDED | {"data": 6, "zero": 1},
    "hsdp-of-one": SHARDED | {"data": 2, "shard": 1},
    "hsdp-past-the-job": SHARDED | {"data": 3, "shard": 8},
    "hsdp-sharded-experts": SHARDED | {"data": 8, "shard": 4, "expert": 2},
}
DEGREES = LAYOUTS | HSDP | MORE_HSDP


def settings(layout):
    return {f"parallel.{key}": value for key, value in DEGREES[layout].items()}


def assert_same_curves(job, run, tolerance=1e-4, one="one"):
    for key in ("step", "loss", "grad_norm", "validation_loss"):
        np.testing.assert_allclose(job.curve(run, key), job.curve(one, key), tolerance, 0, key)


def assert_same_state(job, run):
    """Adam's mean holds every tensor's gradients, whose scale the weights would hide."""
    ours, expected = (checkpoints.read(job.checkpoint(name, 10)) for name in (run, "one"))
    assert set(ours) == set(expected)
    for name in expected:
        # A key's bias has no gradient, so Adam turns its rounding errors into full steps.
        if not (name.startswith("weights/") and name.endswith("qkv.bias")):
            assert checkpoints.relative_error(ours[name], expected[name]) < 2e-3, name


each_model = pytest.mark.parametrize("job", MODELS, indirect=True)


def cases(layouts, every_model=True):
    """The models take turns, and with `every_model` the others are exhaustive tests."""
    chosen = []
    for turn, name in zip(cycle(MODELS), layouts):
        chosen.append(("moe" if "expert" in name else turn, name))
        if every_model and "expert" not in name:
            others = [model for model in MODELS if model != turn]
            chosen += [pytest.param(model, name, marks=pytest.mark.exhaustive) for model in others]
    return pytest.mark.parametrize(("job", "layout"), chosen, indirect=["job"])


@cases(LAYOUTS)
def test_layout_matches_one_rank(job, layout):
    job.train(layout, settings(layout))
    assert_same_curves(job, layout)
    assert_same_state(job, layout)


@cases(HSDP, every_model=False)
def test_hsdp_matches_one_rank(job, layout):
    test_layout_matches_one_rank(job, layout)


@pytest.mark.exhaustive
@cases(MORE_HSDP, every_model=False)
def test_hsdp_with_other_modes_matches_one_rank(job, layout):
    test_layout_matches_one_rank(job, layout)


@pytest.mark.exhaustive
@pytest.mark.parametrize("job", ["moe"], indirect=True)
def test_hsdp_with_muon_and_lora_goes_on_under_other_layouts(job):
    both = VARIANTS["muon"] | VARIANTS["lora"] | {"train.layer_norms": True}
    job.train("both", both)
    for layout, stop in [("hsdp3", 3), ("tensor", 5), ("hsdp1", 8), ("hsdp-expert", 10)]:
        job.train("both-hsdp", both | settings(layout), [f"--stop-at={stop}"])
    assert_same_curves(job, "both-hsdp", one="both")
    for ours, expected in zip(job.metrics("both-hsdp"), job.metrics("both"), strict=True):
        named = [key for key in expected if "/" in key]
        assert named
        np.testing.assert_allclose([ours[k] for k in named], [expected[k] for k in named], 1e-3)


@pytest.mark.parametrize("job", ["llama"], indirect=True)
def test_resuming_under_hsdp_keeps_the_bits(job):
    layout = settings("hsdp3") | {"train.precision": "bf16"}
    job.train("hsdp-unbroken", layout)
    job.train("hsdp-broken", layout, ["--stop-at=4"])
    job.train("hsdp-broken", layout)
    assert list(job.curve("hsdp-broken", "loss")) == list(job.curve("hsdp-unbroken", "loss"))


@cases([*ALONE, "expert"], every_model=False)
def test_bf16_stays_near_one_rank(job, layout):
    job.train(f"bf16-{layout}", settings(layout) | {"train.precision": "bf16"})
    assert_same_curves(job, f"bf16-{layout}", 2e-2)


@each_model
@pytest.mark.parametrize(
    ("layout", "recompute"), [("zero3-tensor", "block"), ("tensor-pipeline", "cheap")]
)
def test_recompute_under_a_layout(job, layout, recompute):
    job.train(recompute, settings(layout) | {"train.recompute": recompute})
    assert_same_curves(job, recompute)


VARIANTS = {
    "muon": {"optimizer.name": "muon"},
    "sgd": {"optimizer.name": "sgd", "optimizer.lr": 0.05},
    "lora": {"model.lora_rank": 3},
}


@each_model
@pytest.mark.parametrize("variant", VARIANTS)
def test_other_ways_to_train_match_one_rank(job, variant):
    job.train(variant, VARIANTS[variant])
    moe = job.spec["model"]["arch"] == "moe"
    for layout in ["expert-zero1", "expert-tensor"] if moe else ["zero3-tensor", "zero1-pipeline"]:
        job.train(f"{variant}-{layout}", VARIANTS[variant] | settings(layout))
        assert_same_curves(job, f"{variant}-{layout}", one=variant)


@each_model
def test_a_run_goes_on_under_other_layouts(job):
    first = "expert-tensor" if job.spec["model"]["arch"] == "moe" else "zero3-tensor"
    for layout, stop in [(first, 2), ("context-pipeline", 4), ("zero3-on-three", 6)]:
        job.train("moving", settings(layout), [f"--stop-at={stop}"])
    job.train("moving", flags=["--stop-at=8"])
    job.train("moving", settings("zero1-interleaved"))
    assert_same_curves(job, "moving")
    assert_same_state(job, "moving")


@each_model
def test_resuming_under_one_layout_keeps_the_bits(job):
    """Only one copy of a tied or replicated tensor is saved, so copies that drift would show."""
    layout = settings("tensor-pipeline") | {"train.precision": "bf16"}
    job.train("unbroken", layout)
    job.train("broken", layout, ["--stop-at=4"])
    job.train("broken", layout)
    for key in ("loss", "grad_norm"):
        np.testing.assert_array_equal(job.curve("broken", key), job.curve("unbroken", key))


@pytest.mark.exhaustive
@pytest.mark.parametrize("job", ["moe"], indirect=True)
@pytest.mark.parametrize("layout", DEGREES)
def test_muons_divided_matrices_match_one_rank(job, layout):
    if not job.metrics("muon-alone"):
        job.train("muon-alone", VARIANTS["muon"])
    job.train(f"divided-{layout}", VARIANTS["muon"] | settings(layout))
    assert_same_curves(job, f"divided-{layout}", one="muon-alone")
