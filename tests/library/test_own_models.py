"""The examples, built outside the checkout against an installed library."""

import re

import numpy as np
import pytest

from tests.support.project import VOCAB


@pytest.fixture
def job(project, outside):
    sizes = {"layers": 3, "width": 32, "heads": 4, "hidden": 49, "context": 16, "vocab": VOCAB}
    project.spec["model"] = {"library": str(outside[0] / "swish.so")} | sizes
    project.spec["train"]["steps"] = 10
    project.spec["optimizer"] = {"lr": 6e-4, "clip": 0.5}
    return project


def assert_same_curves(job, run, tolerance=1e-4):
    for key in ("loss", "grad_norm"):
        np.testing.assert_allclose(job.curve(run, key), job.curve("one", key), tolerance, 0, key)


def test_the_eager_example_learns(outside):
    folder, build = outside
    command = re.search(r"(cc .*) \*/", (folder / "spirals.c").read_text())[1]
    losses = [float(line.split()[-1]) for line in build(command).splitlines()]
    assert losses[0] > 0.5 and losses[-1] < 0.05


def test_the_example_spec_learns_and_samples(project, outside, device):
    spec = outside[0] / "swish.yaml"
    project.bt("train", spec, "--set=output=run", f"--set=train.device={device}")
    losses = project.curve("run", "loss")
    assert losses[0] > 5 and losses[-1] < 2
    # It has learnt its own source, so its likeliest continuation is made of that file's pieces.
    flags = ["--prompt=static", "--max-tokens=20", "--temperature=0"]
    text, source = project.bt("generate", "run", *flags).stdout, spec.with_suffix(".c").read_text()
    pieces = [text[i : i + 3] for i in range(len("static"), len(text) - 3)]
    assert len(pieces) >= 15 and np.mean([piece in source for piece in pieces]) > 0.7


def test_every_way_to_run_it_matches_one_rank(job):
    job.train("one")
    for run, settings in {
        "unfused": {"train.compile": "false"},
        "tensor": {"parallel.tensor": 2},
        "zero3": {"parallel.data": 2, "parallel.zero": 3},
        "stages": {"parallel.pipeline": 2, "train.recompute": "block"},
    }.items():
        job.train(run, settings)
        assert_same_curves(job, run)
    job.train("moving", {"parallel.tensor": 2}, ["--stop-at=4"])
    job.train("moving")
    assert_same_curves(job, "moving")
    job.train("bf16", {"train.precision": "bf16"})
    assert_same_curves(job, "bf16", 2e-2)


def test_options_reach_the_model_and_cannot_change(job):
    job.train("one", flags=["--stop-at=2"])
    job.spec["model"]["options"] = {"slope": 30}
    job.train("steep", flags=["--stop-at=2"])
    assert job.curve("steep", "loss")[0] != job.curve("one", "loss")[0]
    assert "model.options" in job.train("one", status=2).stderr


@pytest.mark.parametrize(
    ("options", "words"), [({"slop": 1}, "it has slope"), ({"slope": "steep"}, "must be a number")]
)
def test_wrong_options_are_refused(job, options, words):
    job.spec["model"]["options"] = options
    assert words in job.train("run", status=2).stderr


MISMATCH = """
static bt_prediction build(bt_graph *g, const bt_model_config *c, bt_value tokens, bt_value places)
{
    bt_value words = bt_table(g, "words", c->vocab, c->embed, 1);
    bt_value x = bt_embedding(g, words, tokens);
    return (bt_prediction){%s, words};
}
const bt_model_library bt_library = {BT_LIBRARY_VERSION, build};
"""


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("int unrelated;", ["has no architecture"]),
        ("const bt_model_library bt_library = {99};", ["newer BluTrain"]),
        (MISMATCH % "bt_add(g, x, words)", ["add", "67"]),
        (MISMATCH % "BT_NONE", ["hidden"]),
    ],
    ids=["empty", "newer", "mismatch", "nothing"],
)
def test_a_wrong_library_is_refused(job, outside, source, words):
    folder, build = outside
    (folder / "wrong.c").write_text(f"#include <blutrain/blutrain.h>\n{source}")
    build("cc -shared -fPIC wrong.c $(pkg-config --cflags --libs blutrain) -o wrong.so")
    error = job.train("run", {"model.library": folder / "wrong.so"}, status=2).stderr
    assert all(word in error for word in words), error


def test_a_file_that_is_no_library_is_refused(job):
    assert "cannot load" in job.train("run", {"model.library": "tokens.npy"}, status=2).stderr
