"""A library's work on whole matrices is divided among the ranks, and gives one rank's run."""

import numpy as np
import pytest

from tests.support import checkpoints
from tests.support.project import MODELS, ROOT

SOURCE = ROOT / "tests/library/matrix_optimizer.c"
LAYOUTS = [
    {"data": 2, "tensor": 2, "zero": 3},
    {"data": 3},
    *(
        pytest.param(layout, marks=pytest.mark.exhaustive)
        for layout in [
            {"data": 4, "shard": 2, "zero": 1, "tensor": 2},
            {"data": 6, "shard": 3, "zero": 3},
            {"data": 4, "expert": 2, "zero": 2},
            {"data": 2, "pipeline": 2, "tensor": 2},
            {"data": 7, "zero": 1},
        ]
    ),
]


@pytest.fixture
def job(project, outside):
    folder, build = outside
    build(f"cc -shared -fPIC {SOURCE} $(pkg-config --cflags --libs blutrain) -o rows.so")
    project.spec["model"] = MODELS["moe"] | {"layers": 5, "hidden": 49}
    project.spec["model"]["library"] = str(folder / "rows.so")
    project.spec["train"] |= {"steps": 4, "batch": 7}
    project.spec["optimizer"] = {"name": "rows", "lr": 1e-3}
    project.spec["optimizer"]["groups"] = [{"match": "layer.1.ffn.*", "weight_decay": 0}]
    return project


@pytest.mark.parametrize("layout", LAYOUTS, ids=lambda layout: "-".join(layout))
def test_it_matches_one_rank(job, layout):
    job.train("one")
    job.train("many", {f"parallel.{key}": value for key, value in layout.items()})
    for key in ("loss", "grad_norm", "step_size"):
        assert job.curve("one", key).min() > 0
        np.testing.assert_allclose(job.curve("many", key), job.curve("one", key), 1e-4, 0, key)
    ours, expected = (checkpoints.read(job.checkpoint(run, 4), "rows.") for run in ("many", "one"))
    for name in expected:
        assert checkpoints.relative_error(ours[name], expected[name]) < 1e-4, name


def test_its_state_may_be_the_weights_and_be_offloaded(job):
    settings = {"train.precision": "bf16", "checkpoint.every": 1}
    job.train("plain", settings)
    job.train("offloaded", settings | {"optimizer.offload": True})
    plain, offloaded = (checkpoints.read(job.checkpoint(run, 4)) for run in ("plain", "offloaded"))
    np.testing.assert_equal(offloaded, plain)
    name = "layer.0.attention.output.weight"
    before = checkpoints.read(job.checkpoint("plain", 3))[f"weights/{name}"]
    np.testing.assert_array_equal(plain[f"rows.previous/{name}"], before)
