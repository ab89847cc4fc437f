"""Benchmarks that otherwise run only on a GPU, at toy sizes on the CPU."""

import numpy as np
import pytest

from bench import fidelity
from tests.support.project import VOCAB, Project, learnable_tokens


def test_the_fidelity_benchmark_finds_the_same_training_on_both_sides(tmp_path):
    project = Project(tmp_path, "cpu")
    sequence, steps = project.spec["model"]["context"], 40
    tokens = learnable_tokens(steps * fidelity.BATCH * sequence + 1, VOCAB)
    np.save(path := project.folder / "tokens.npy", tokens)
    files = {"train": str(path), "validation": str(path)}
    project.spec["data"] = files | {"sequence": sequence, "shuffle": False}
    project.spec["train"] |= {"steps": steps, "batch": fidelity.BATCH}
    project.spec["optimizer"] = fidelity.OPTIMIZER | {"lr": 3e-3}
    project.spec["eval"] = {"every": steps, "batches": "all"}
    bf16, fp8, gradient_error = (row["figure"] for row in fidelity.against_pytorch(project))
    assert bf16 == pytest.approx(1, abs=2e-3)
    assert fp8 == pytest.approx(1, abs=1e-2)
    assert gradient_error < 4
