"""cnn-bilstm, against the results that tests/peers/classifier.py stored, and against itself."""

import json

import numpy as np
import pytest

from tests.support import checkpoints, tables
from tests.support.project import ROOT


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"train.compile": False, "train.recompute": "block"},
        {"parallel.pipeline": 2, "train.micro_batch": tables.BATCH},
    ],
)
def test_gradients_scores_and_labels_match_pytorch(project, settings):
    project.env["ASAN_OPTIONS"] = "detect_leaks=0"  # Open MPI leaks
    golden = np.load(ROOT / "tests/models/golden/cnn-bilstm.npz")
    tables.assert_matches(tables.train_and_score(project, settings), golden)


def test_ranks_match_one_with_the_same_micro_batch(project):
    tables.use_table(project)
    project.spec["model"]["dropout"] = 0.2
    project.spec["train"] |= {"batch": 11, "micro_batch": 6}
    project.spec["data"]["class_weights"] = "balanced"
    project.train("one")
    project.train("two", {"resources.ranks": 2, "parallel.zero": 3})
    for key in ("loss", "grad_norm", "validation_loss"):
        np.testing.assert_allclose(project.curve("two", key), project.curve("one", key), 1e-4)
    one, two = (
        checkpoints.read(project.checkpoint(run, 10), "weights/norm.") for run in ("one", "two")
    )
    np.testing.assert_allclose(two["variance"], one["variance"], 1e-4)


def test_a_resumed_run_has_the_same_bits_and_guards_its_rows(project):
    tables.use_table(project)
    project.spec["model"]["dropout"] = 0.2
    project.train("unbroken", {"train.steps": 25})
    project.train("broken", {"train.steps": 25}, ["--stop-at=7"])
    project.train("broken", {"train.steps": 25})
    for key in ("loss", "validation_loss"):
        np.testing.assert_array_equal(project.curve("broken", key), project.curve("unbroken", key))
    (project.folder / "table.csv").write_text(
        tables.as_csv([tables.HEADER, *tables.make_rows(seed=2)])
    )
    assert "has changed" in project.train("broken", {"train.steps": 30}, status=2).stderr


def test_balanced_weights_are_inverse_frequencies(project):
    tables.use_table(project)
    classes, counts = np.unique([row[-1] for row in tables.make_rows()[:120]], return_counts=True)
    project.train("balanced", {"data.class_weights": "balanced"})
    project.spec["data"]["class_weights"] = dict(zip(classes, 1 / counts, strict=True))
    project.train("given")
    np.testing.assert_allclose(
        project.curve("balanced", "loss"), project.curve("given", "loss"), 1e-5
    )


def test_it_is_planned_and_is_no_language_model(project):
    tables.use_table(project)
    plan = json.loads(project.bt("plan", *project.arguments("run"), "--json").stdout)
    lstms = 2 * 4 * 7 * (6 + 7 + 1) + 2 * 4 * 7 * (14 + 7 + 1)
    assert plan["parameters"] == 6 * (3 + 1) + 2 * 6 + lstms + 3 * (5 * 14 + 1)
    project.train("run")
    assert "bt predict" in project.bt("export", "run", "exported", status=2).stderr
    assert "bt predict" in project.bt("generate", "run", "--prompt=a", status=2).stderr
    assert "parallel.tensor" in project.train("other", {"parallel.tensor": 2}, status=2).stderr
