"""A steady step has one blocking host collective, and does not wait for storage."""

import itertools
import subprocess

import numpy as np
import pytest

from tests.support.project import MODELS, ROOT, VOCAB, Project, learnable_tokens, the_error

STEPS = 30
preloads = pytest.mark.skipif(Project.is_sanitized, reason="ASan must be the first library")


@pytest.fixture(scope="module")
def probe(tmp_path_factory):
    library = tmp_path_factory.mktemp("probe") / "step_probe.so"
    source = ROOT / "tests/support/step_probe.c"
    subprocess.run(
        ["mpicc", "-D_GNU_SOURCE", "-shared", "-fPIC", source, "-o", library, "-ldl"], check=True
    )
    return {"LD_PRELOAD": str(library)}


def calls_between_steps(project, rank):
    """The step's reduction is the only all-reduce of many numbers. Gives what precedes each."""
    calls = (project.folder / f"calls-{rank}.txt").read_text().splitlines()
    steps = [i for i, c in enumerate(calls) if c.startswith("Allreduce") and int(c.split()[1]) > 8]
    return [calls[before + 1 : after] for before, after in itertools.pairwise(steps)]


LAYOUTS = [
    {"parallel.data": 2, "train.layer_norms": "true"},
    {"parallel.data": 2, "parallel.zero": 3, "objective.z_loss": 1e-4},
    {"parallel.tensor": 2},
    {"parallel.pipeline": 2, "train.micro_batch": 2},
    {"parallel.expert": 2},
    pytest.param({"parallel.context": 2, "parallel.pipeline": 2}, marks=pytest.mark.exhaustive),
]


@preloads
@pytest.mark.parametrize("layout", LAYOUTS, ids=lambda layout: "-".join(layout))
def test_a_steady_step_has_one_blocking_host_collective(project, probe, layout):
    project.spec["model"] = MODELS["moe"]
    project.env |= probe
    project.train("run", layout | {"train.steps": STEPS})
    assert list(project.curve("run", "step")) == list(range(1, STEPS + 1))
    for rank in (0, 1):
        assert calls_between_steps(project, rank) == [[]] * (STEPS - 1)


@preloads
def test_steps_go_on_while_all_storage_stalls(project, probe):
    settings = {"parallel.data": 2, "train.steps": 10**6}
    project.train("clean", settings, ["--stop-at=50"])
    project.env |= probe | {"STALLED_STEPS": "40"}
    log = project.train("run", settings, ["--stop-at=50"]).stderr
    assert log.count("reached step 43 during the stall") == 2
    for key in ("step", "loss", "grad_norm"):
        np.testing.assert_array_equal(project.curve("run", key), project.curve("clean", key))


def test_a_bad_sample_that_was_prefetched_fails_only_its_own_step(project):
    """Ids of a corpus this large are checked only as they are read. The file is sparse."""
    tokens = np.lib.format.open_memmap(
        project.folder / "tokens.npy", "w+", np.uint16, (51 * 10**6,)
    )
    tokens[:4000] = learnable_tokens(4000, VOCAB)
    tokens[6 * 16 * 4 + 16 * 5 + 3] = VOCAB  # in the second rank's part of step 5
    tokens.flush()
    settings = {"parallel.data": 2, "data.shuffle": "false"}
    project.train("run", settings, ["--stop-at=4"])
    assert "tokens.npy" in the_error(project.train("other", settings, status=2))
    assert list(project.curve("other", "step")) == [1, 2, 3, 4]
