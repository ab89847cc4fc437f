"""Every family against what tests/peers/families.py stored, and under each way to shard it."""

import json
import random

import numpy as np
import pytest

from tests.support import families, pretrained
from tests.support.families import CONFIGS, GOLDEN

LAYOUTS = {
    "zero3": {"data": 2, "zero": 3},
    "tensor": {"tensor": 2},
    "pipeline": {"pipeline": 2},
    "context": {"context": 2},
    "expert": {"expert": 2},
}
MATRIX = [
    (name, layout)
    for name in CONFIGS
    for layout in LAYOUTS
    if layout != "expert" or "num_experts_per_tok" in CONFIGS[name]
]
SAMPLE = {
    (name, random.Random(name).choice([b for a, b in MATRIX if a == name])) for name in CONFIGS
}


def expected(name):
    return json.loads((GOLDEN / f"{name}.json").read_text())


@pytest.mark.parametrize("name", CONFIGS)
def test_it_trains_decodes_and_exports_as_transformers_does(project, name):
    theirs = expected(name)
    pretrained.assert_same_curves(pretrained.train(project, GOLDEN / name), theirs)
    np.testing.assert_allclose(
        pretrained.decoded_log_probs(project, "run"), theirs["log_probs"], atol=2e-4
    )

    project.bt("export", "run", "exported")
    tensors = pretrained.read_tensors(project.folder / "exported")
    assert set(tensors) == set(theirs["sketches"])
    for key, sketch in theirs["sketches"].items():
        np.testing.assert_allclose(pretrained.sketch(tensors[key]), sketch, 0, 2e-4, key)
    came, went = (
        json.loads((folder / "config.json").read_text())
        for folder in (GOLDEN / name, project.folder / "exported")
    )
    assert {key: went[key] for key in came} == came | {"dtype": "float32"}


@pytest.mark.parametrize("name", CONFIGS)
def test_its_config_keys_in_a_spec_give_the_same_model(project, name):
    """Fresh weights depend on the seed and their names alone."""
    pretrained.start_from(project, GOLDEN / name / "config.json")
    project.train("imported", flags=["--stop-at=2"])
    project.spec["model"] = CONFIGS[name] | {"arch": families.model_type(name), "vocab_size": 67}
    project.spec["model"]["rms_norm_eps"] = json.loads(
        (GOLDEN / name / "config.json").read_text()
    ).get("rms_norm_eps")
    project.train("written", flags=["--stop-at=1"])
    project.train("written", flags=["--stop-at=2"])
    assert project.curve("written", "loss").tolist() == project.curve("imported", "loss").tolist()

    project.bt("export", "written", "exported")
    np.testing.assert_allclose(
        pretrained.decoded_log_probs(project, "exported"),
        pretrained.decoded_log_probs(project, "written"),
        atol=1e-6,
    )
    plan = json.loads(project.bt("plan", *project.arguments("written"), "--json").stdout)
    assert plan["parameters"] == expected(name)["parameters"]


@pytest.mark.parametrize(
    ("name", "layout"),
    [pytest.param(*case, marks=[] if case in SAMPLE else pytest.mark.matrix) for case in MATRIX],
)
def test_any_layout_matches_transformers(project, name, layout):
    degrees = {f"parallel.{key}": value for key, value in LAYOUTS[layout].items()}
    curves = pretrained.train(project, GOLDEN / name, settings=degrees)
    pretrained.assert_same_curves(curves, expected(name))
