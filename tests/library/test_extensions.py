"""A library's family, objective and optimizer, and the research keys, against PyTorch."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from tests.support import checkpoints, extensions, pretrained
from tests.support.project import ROOT, the_error

EXPECTED = json.loads(extensions.GOLDEN.read_text())
EXPERIMENTS = [name for name in EXPECTED if name != "made_by"]
TENSOR_AND_ZERO3 = {"parallel.tensor": 2, "parallel.data": 2, "parallel.zero": 3}


@pytest.fixture
def start(project, outside):
    def for_experiment(name):
        pretrained.start_from(project, pretrained.GOLDEN / "llama")
        spec, folder = project.spec, outside[0]
        if name == "gated":
            spec["model"] = extensions.GATED | {"library": str(folder / "gated.so"), "arch": name}
            spec["model"]["window"] = extensions.WINDOW
            project.train("first", flags=["--stop-at=0"])
            shapes = checkpoints.read(project.checkpoint("first", 0), "weights/")
            weights = {key: extensions.first_weight(key, w.shape) for key, w in shapes.items()}
            checkpoints.replace_weights(project.checkpoint("first", 0), weights)
            spec["model"] = {"from": "first"}
        elif name == "smoothed":
            spec["model"]["library"] = str(folder / "smoothing.so")
            spec["objective"] = {"name": name, "smoothing": extensions.SMOOTHING}
        elif name == "lion":
            spec["model"]["library"] = str(folder / "lion.so")
            spec["optimizer"] |= extensions.LION | {"name": name}
        elif name == "z_loss":
            spec["objective"] = {"z_loss": extensions.Z_LOSS}
        else:
            spec["optimizer"]["groups"] = [group for group, _ in extensions.GROUPS]
            spec["train"]["layer_norms"] = True
        return project

    return for_experiment


def assert_matches_pytorch(project, run, name):
    for key, curve in EXPECTED[name].items():
        # A gradient that is 0 but for rounding may have either sign.
        tolerance = 2e-3 if key == "sign_agreement" else pretrained.TOLERANCE
        relative = "norm" in key
        np.testing.assert_allclose(
            project.curve(run, key), curve, tolerance * relative, tolerance * (not relative), key
        )


@pytest.mark.parametrize("name", EXPERIMENTS)
def test_it_matches_pytorch_alone_and_in_a_pipeline(start, name):
    project = start(name)
    project.train("one")
    assert_matches_pytorch(project, "one", name)
    project.train("stages", {"parallel.pipeline": 2, "train.micro_batch": 1})
    assert_matches_pytorch(project, "stages", name)


@pytest.mark.parametrize("name", EXPERIMENTS)
def test_it_matches_under_tensor_parallel_and_zero3_and_resumes_bit_for_bit(start, name):
    project = start(name)
    project.train("whole", TENSOR_AND_ZERO3)
    assert_matches_pytorch(project, "whole", name)
    project.train("resumed", TENSOR_AND_ZERO3, ["--stop-at=4"])
    project.train("resumed", TENSOR_AND_ZERO3)
    np.testing.assert_equal(
        *(checkpoints.read(project.checkpoint(run, 10)) for run in ("whole", "resumed"))
    )


def test_the_example_family_decodes_what_it_evaluates(start):
    project = start("gated")
    project.train("run")
    decoded = pretrained.decoded_log_probs(project, "run")
    np.save(project.folder / "prompt.npy", pretrained.tokens()[: pretrained.SEQUENCE])
    settings = {"data.validation": "prompt.npy", "data.sequence": pretrained.SEQUENCE - 1}
    evaluated = json.loads(
        project.bt("eval", *project.arguments("run", settings), "--json", "--checkpoint=run").stdout
    )
    assert -np.mean(decoded) == pytest.approx(evaluated["loss"], abs=1e-5)


def test_an_objectives_metric_is_validated_too(start):
    project = start("smoothed")
    np.save(project.folder / "held.npy", pretrained.tokens()[:200])
    project.train("run", {"data.validation": "held.npy", "objective.smoothing": 0})
    (last,) = [line for line in project.metrics("run") if "validation_loss" in line]
    assert last["validation/nll"] == pytest.approx(last["validation_loss"], abs=1e-5)


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("gated", "model.window", 2),
        ("gated", "model.options.window", 2),
        ("smoothed", "objective.smoothing", 0.5),
        ("lion", "optimizer.beta1", 0.1),
    ],
)
def test_set_reaches_each_option_and_a_resume_notices(start, name, key, value):
    project = start(name)
    project.train("run", {key: value}, ["--stop-at=4"])
    assert abs(project.curve("run", "loss")[3] - EXPECTED[name]["loss"][3]) > 1e-3
    assert f"{key.split('.')[0]}.options was" in the_error(project.train("run", {key: 1}, status=2))


@pytest.mark.parametrize(
    ("name", "settings", "words"),
    [
        ("gated", {"model.windw": 2}, "no option windw; it has window"),
        ("gated", {"model.window": 0.5}, "window: expected a whole number from 1"),
        ("smoothed", {"objective.smoothing": 2}, "expected a number from 0 to 1"),
        ("smoothed", {"objective.name": "smooth"}, "does not define `const bt_objective"),
        ("smoothed", {"objective": "causal_lm"}, "unknown key 'objective.smoothing'"),
        ("lion", {"optimizer.state": "bf16"}, "lion cannot keep its state in bf16"),
        ("z_loss", {"objective.name": "classify", "objective.z_loss": "null"}, "objective"),
        ("z_loss", {"model.library": "tokens.npy"}, "nothing in it is used"),
        ("groups", {"optimizer.groups": "[{match: token}]"}, "'token' matches no parameter"),
        ("groups", {"optimizer.groups": "[{match: '*', frozen: true}]"}, "freezes every"),
        ("groups", {"optimizer.groups": "[{match: '*', lr: 1}]"}, "group 1"),
    ],
)
def test_mistakes_are_refused_with_their_cause(start, name, settings, words):
    assert words in the_error(start(name).train("run", settings, status=2))


def test_a_model_that_a_librarys_optimizer_trained_does_not_need_it(start):
    project = start("lion")
    library = Path(shutil.copy(project.spec["model"]["library"], project.folder))
    project.train("run", {"model.library": library})
    library.unlink()
    project.bt("export", "run", "exported")
    pretrained.start_from(project, "run")
    project.train("tuned", flags=["--stop-at=1"])
    assert project.curve("tuned", "loss")[0] < EXPECTED["lion"]["loss"][0] - 0.1


def test_a_group_that_is_no_longer_frozen_starts_its_state_from_zero(start):
    project = start("groups")
    project.train("run", flags=["--stop-at=2"])
    project.train("run", {"optimizer.groups": "[]"}, ["--allow-change", "--stop-at=3"])
    before, after = (checkpoints.read(project.checkpoint("run", step)) for step in (2, 3))
    name = "layer.0.attention.output.weight"
    assert f"adamw.mean/{name}" not in before
    np.testing.assert_allclose(
        after[f"adamw.square/{name}"], 0.05 * (after[f"adamw.mean/{name}"] / 0.1) ** 2, rtol=1e-4
    )


@pytest.mark.parametrize("arch", ["gpt2", "llama"])
def test_init_std_scales_the_fresh_weights(project, arch):
    project.spec["model"]["arch"] = arch
    project.train("usual", flags=["--stop-at=0"])
    project.train("wide", {"model.init_std": 0.08}, ["--stop-at=0"])
    usual, wide = (
        checkpoints.read(project.checkpoint(run, 0), "weights/") for run in ("usual", "wide")
    )
    for name, weight in usual.items():
        np.testing.assert_allclose(wide[name], weight * (4 if name.endswith("weight") else 1), 1e-6)


@pytest.mark.parametrize("name", ["gated_attention", "label_smoothing", "lion"])
def test_an_example_is_short(name):
    assert len((ROOT / f"examples/library/{name}.c").read_text().splitlines()) < 80
